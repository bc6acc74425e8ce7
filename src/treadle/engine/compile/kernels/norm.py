"""A form of bfloat16 batch norm that suits Inductor on a CPU.

Inductor's own batch norm walks down one vector of channels at a time, through the whole of a channels-last
activation, and is slower than the uncompiled kernel. Here the sums are taken over blocks of rows that
stay in the cache, and the rest is one multiply-add that fuses with the ReLU and residual add next to it.

`forward` and `backward` stand in for ATen's operators during a trace, and decline what they are not meant for.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile.kernels.registry import formula
from treadle.engine.plan import divisors

_BLOCK_ROWS = 64


def _applies(x: Tensor, training: bool) -> bool:
    # The one-pass variance loses digits that only a bfloat16 input never had.
    channels_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return training and x.device.type == "cpu" and x.dtype == torch.bfloat16 and channels_last


def _blocks(x: Tensor) -> Tensor:
    """Return [N, C, H, W] as float32 [blocks, rows, C]."""
    rows = max(d for d in divisors(x.numel() // x.shape[1]) if d <= _BLOCK_ROWS)
    return x.permute(0, 2, 3, 1).reshape(-1, rows, x.shape[1]).float()


def _like(x: Tensor, blocks: Tensor) -> Tensor:
    samples, channels, height, width = x.shape
    return blocks.to(x.dtype).view(samples, height, width, channels).permute(0, 3, 1, 2)


def _stored(vector: Tensor) -> Tensor:
    """Inductor would otherwise work a per-channel value out again for every pixel, square root and all."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(vector, (1,))


def _total(blocks: Tensor) -> Tensor:
    return blocks.sum(1).sum(0)


@formula
def moments(x: Tensor) -> Tensor:
    """Return each channel's sum and sum of squares, as [2, C]."""
    blocks = _blocks(x)
    return torch.stack([_total(blocks), _total(blocks * blocks)])


@formula
def affine(x: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    return (x.float() * gain[:, None, None] + offset[:, None, None]).to(x.dtype)


@formula
def gradient_sums(gradient: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """Return each channel's sum of the gradient, and of its product with the centred input, as [2, C]."""
    incoming = _blocks(gradient)
    return torch.stack([_total(incoming), _total(incoming * (_blocks(x) - mean))])


@formula
def input_gradient(x: Tensor, slope: Tensor, offset: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
    return _like(x, _blocks(x) * slope + offset + _blocks(gradient) * gain)


def forward(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    moving_mean: Tensor | None,
    moving_variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Any:
    if not _applies(x, training) or any(v is not None and v.dtype == torch.float64 for v in (scale, shift)):
        return NotImplemented
    sums, count = moments(x), x.numel() // x.shape[1]
    mean = _stored(sums[0] / count)
    variance = (sums[1] / count - mean * mean).clamp(min=0)
    inverse = torch.rsqrt(variance + epsilon)
    if moving_mean is not None and moving_variance is not None:
        moving_mean.copy_(momentum * mean + (1 - momentum) * moving_mean)
        moving_variance.copy_(momentum * count / (count - 1) * variance + (1 - momentum) * moving_variance)
    gain = inverse if scale is None else inverse * scale
    offset = -mean * gain if shift is None else shift - mean * gain
    return affine(x, _stored(gain), _stored(offset)), mean, inverse


def backward(
    gradient: Tensor,
    x: Tensor,
    scale: Tensor | None,
    moving_mean: Tensor | None,
    moving_variance: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    epsilon: float,
    needed: list[bool],
) -> Any:
    if not _applies(x, training) or mean.dtype != torch.float32:  # The kernels read these vectors as float32.
        return NotImplemented
    sums, count = gradient_sums(gradient, x, mean), x.numel() // x.shape[1]
    to_shift, to_scale = sums[0].clone(), sums[1] * inverse
    gain = inverse if scale is None else inverse * scale
    slope = -to_scale * inverse * gain / count
    to_x = input_gradient(x, _stored(slope), _stored(-to_shift * gain / count - mean * slope), gradient, _stored(gain))
    return tuple(g if wanted else None for g, wanted in zip((to_x, to_scale, to_shift), needed, strict=True))
