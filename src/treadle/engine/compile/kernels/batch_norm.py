"""A decomposition of bfloat16 batch norm for which Inductor generates fast CPU code.

Inductor's own batch norm reads a whole channels-last activation once for each vector of channels, and is slower than
the eager kernel. Here the sums are taken over blocks of rows that stay in the cache, and the rest is one multiply-add
that fuses with a following ReLU and residual addition. An unsupported case returns NotImplemented, so ATen's op stays.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile.kernels.registry import composite_op
from treadle.engine.compile.kernels.torch_internals import force_stride_order
from treadle.engine.plan import divisors

_BLOCK_ROWS = 64


def _is_supported(x: Tensor, training: bool) -> bool:
    # Only bfloat16, because the variance is computed as E[x²] - E[x]², which is too imprecise for float32 inputs.
    channels_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return training and x.is_cpu and x.dtype == torch.bfloat16 and channels_last and force_stride_order() is not None


def _blocks(x: Tensor) -> Tensor:
    """Reshape [N, C, H, W] to float32 [blocks, rows, C], where each row is one pixel."""
    rows = max(d for d in divisors(x.numel() // x.shape[1]) if d <= _BLOCK_ROWS)
    return x.permute(0, 2, 3, 1).reshape(-1, rows, x.shape[1]).float()


def _materialize(vector: Tensor) -> Tensor:
    """Make Inductor store a per-channel vector. Otherwise it recomputes it, square root included, for every pixel."""
    return force_stride_order()(vector, (1,))


def _channel_sum(blocks: Tensor) -> Tensor:
    return blocks.sum(1).sum(0)


@composite_op
def moment_sums(x: Tensor) -> Tensor:
    """Return each channel's sum and sum of squares, as [2, C]."""
    blocks = _blocks(x)
    return torch.stack([_channel_sum(blocks), _channel_sum(blocks * blocks)])


@composite_op
def affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x.float() * scale[:, None, None] + shift[:, None, None]).to(x.dtype)


@composite_op
def gradient_sums(gradient: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """Return each channel's sum of the gradient, and of its product with the centred input, as [2, C]."""
    blocks = _blocks(gradient)
    return torch.stack([_channel_sum(blocks), _channel_sum(blocks * (_blocks(x) - mean))])


@composite_op
def input_gradient(x: Tensor, slope: Tensor, shift: Tensor, gradient: Tensor, scale: Tensor) -> Tensor:
    samples, channels, height, width = x.shape
    blocks = _blocks(x) * slope + shift + _blocks(gradient) * scale
    return blocks.to(x.dtype).view(samples, height, width, channels).permute(0, 3, 1, 2)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not _is_supported(x, training) or any(v is not None and v.dtype == torch.float64 for v in (weight, bias)):
        return NotImplemented
    sums, count = moment_sums(x), x.numel() // x.shape[1]
    mean = _materialize(sums[0] / count)
    variance = (sums[1] / count - mean * mean).clamp(min=0)
    invstd = torch.rsqrt(variance + eps)
    if running_mean is not None and running_var is not None:
        running_mean.copy_(momentum * mean + (1 - momentum) * running_mean)
        running_var.copy_(momentum * count / (count - 1) * variance + (1 - momentum) * running_var)
    scale = invstd if weight is None else invstd * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return affine(x, _materialize(scale), _materialize(shift)), mean, invstd


def backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    training: bool,
    eps: float,
    output_mask: list[bool],
) -> Any:
    if not _is_supported(x, training) or mean.dtype != torch.float32:  # The C++ kernels read these vectors as float32.
        return NotImplemented
    sums, count = gradient_sums(gradient, x, mean), x.numel() // x.shape[1]
    grad_bias, grad_weight = sums[0].clone(), sums[1] * invstd
    scale = invstd if weight is None else invstd * weight
    slope = -grad_weight * invstd * scale / count
    slope, shift = _materialize(slope), _materialize(-grad_bias * scale / count - mean * slope)
    grad_x = input_gradient(x, slope, shift, gradient, _materialize(scale))
    return tuple(g if keep else None for g, keep in zip((grad_x, grad_weight, grad_bias), output_mask, strict=True))
