"""Decomposes channels-last batch norm into per-channel sums and multiply-adds, which fuse into the native operators.

Where there are none, bfloat16 is still decomposed for Inductor, whose own batch norm reads the whole activation once
for each vector of channels. The sums here are taken over blocks of rows that stay in the cache. An unsupported case
returns NotImplemented, so ATen's operator stays.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile.kernels import native
from treadle.engine.compile.kernels.registry import composite_op
from treadle.engine.compile.kernels.torch_internals import force_stride_order
from treadle.engine.plan import divisors

_BLOCK_ROWS = 64


def _is_native(x: Tensor) -> bool:
    return native.target_for(x.dtype, x.shape[1]) is not None


def _is_supported(inductor: bool, x: Tensor, *vectors: Tensor | None) -> bool:
    if not (x.is_cpu and x.ndim == 4 and x.numel() and x.is_contiguous(memory_format=torch.channels_last)):
        return False
    if any(vector is not None and vector.dtype == torch.float64 for vector in vectors):
        return False
    # The sums below give the variance as E[x²] - E[x]² in float32, which is precise enough only for bfloat16.
    return _is_native(x) or (inductor and x.dtype == torch.bfloat16 and force_stride_order() is not None)


def _blocks(x: Tensor) -> Tensor:
    """Reshape [N, C, H, W] to float32 [blocks, rows, C], where each row is one pixel."""
    rows = max(d for d in divisors(x.numel() // x.shape[1]) if d <= _BLOCK_ROWS)
    return x.permute(0, 2, 3, 1).reshape(-1, rows, x.shape[1]).float()


def _materialize(x: Tensor, *vectors: Tensor) -> Sequence[Tensor]:
    """Make Inductor store per-channel vectors. Otherwise it recomputes them, square root included, for every pixel."""
    return vectors if _is_native(x) else [force_stride_order()(vector, (1,)) for vector in vectors]


def _empty_sums(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((2, x.shape[1]), dtype=torch.float64)


def _empty_images(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def _empty_vectors(count: int) -> Any:
    return lambda like, *_: tuple(like.new_empty(like.shape[-1], dtype=torch.float32) for _ in range(count))


def _channel_sum(blocks: Tensor) -> Tensor:
    return blocks.sum(1).sum(0).double()


@composite_op(_empty_sums)
def moment_sums(x: Tensor) -> Tensor:
    """Return each channel's sum and sum of squares, as float64 [2, C]."""
    blocks = _blocks(x)
    return torch.stack([_channel_sum(blocks), _channel_sum(blocks * blocks)])


@composite_op(_empty_images)
def affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x.float() * scale[:, None, None] + shift[:, None, None]).to(x.dtype)


@composite_op(_empty_sums)
def gradient_sums(gradient: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """Return each channel's sum of the gradient, and of its product with the centred input, as float64 [2, C]."""
    blocks = _blocks(gradient)
    return torch.stack([_channel_sum(blocks), _channel_sum(blocks * (_blocks(x) - mean))])


@composite_op(_empty_images)
def input_gradient(x: Tensor, slope: Tensor, shift: Tensor, gradient: Tensor, scale: Tensor) -> Tensor:
    samples, channels, height, width = x.shape
    blocks = _blocks(x) * slope + shift + _blocks(gradient) * scale
    return blocks.to(x.dtype).view(samples, height, width, channels).permute(0, 3, 1, 2)


def _scale_and_shift(mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scale = invstd.clone() if weight is None else invstd * weight
    return scale, -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)


@composite_op(_empty_vectors(5))
def forward_vectors(
    sums: Tensor, count: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """From `moment_sums`, return the mean, invstd, `affine`'s scale and shift, and the unbiased variance."""
    mean, square = (sums / count).unbind()
    mean, variance = mean.float(), torch.addcmul(square, mean, mean, value=-1).clamp(min=0).float()
    invstd = torch.rsqrt(variance + eps)
    return mean, invstd, *_scale_and_shift(mean, invstd, weight, bias), variance * (count / max(count - 1, 1))


@composite_op(_empty_vectors(5))
def backward_vectors(
    sums: Tensor, count: int, weight: Tensor | None, mean: Tensor, invstd: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """From `gradient_sums`, return `input_gradient`'s slope, shift and scale, and the weight's and bias's gradients."""
    grad_bias, grad_weight = sums[0].float(), sums[1].float() * invstd
    scale = invstd.clone() if weight is None else invstd * weight
    factor = scale / -count
    slope = grad_weight * invstd * factor
    return slope, torch.addcmul(grad_bias * factor, mean, slope, value=-1), scale, grad_weight, grad_bias


def forward(
    inductor: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not _is_supported(inductor, x, weight, bias, running_mean):
        return NotImplemented
    if training:
        mean, invstd, scale, shift, variance = forward_vectors(
            moment_sums(x), x.numel() // x.shape[1], weight, bias, eps
        )
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_(variance.to(running_var.dtype), momentum)
        return affine(x, *_materialize(x, scale, shift)), *_materialize(x, mean), invstd
    if running_mean is None or running_var is None:
        return NotImplemented
    scale, shift = _scale_and_shift(running_mean.float(), torch.rsqrt(running_var.float() + eps), weight, bias)
    return affine(x, *_materialize(x, scale, shift)), scale.new_empty(0), scale.new_empty(0)


def backward(
    inductor: bool,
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
    # The C++ kernels read the mean as float32.
    if not _is_supported(inductor, x, weight, mean) or mean.dtype != torch.float32:
        return NotImplemented
    if not training:
        if running_mean is None or running_var is None:
            return NotImplemented
        mean, invstd = running_mean.float(), torch.rsqrt(running_var.float() + eps)
    sums, count = gradient_sums(gradient, x, mean), x.numel() // x.shape[1]
    *vectors, grad_weight, grad_bias = backward_vectors(sums, count, weight, mean, invstd)
    slope, shift, scale = _materialize(x, *vectors)
    if training:
        grad_x = input_gradient(x, slope, shift, gradient, scale)
    else:
        grad_x = affine(gradient, scale, torch.zeros_like(scale))
    return tuple(g if keep else None for g, keep in zip((grad_x, grad_weight, grad_bias), output_mask, strict=True))
