"""Pooling."""

import math
from typing import Any

import torch
from torch import Tensor

from treadle.onnx.operators.arithmetic import power
from treadle.onnx.operators.windows import AutoPad, Window, padded, torch_kernel
from treadle.onnx.registry import operator


def _torch_can_pad(window: Window) -> bool:
    return window.before == window.after and all(2 * p <= k for p, k in zip(window.before, window.kernel, strict=True))


def _average(x: Tensor, *settings: Any) -> Tensor:
    """Call torch's average pool. 3-D pooling runs in at least float32, because the CPU has no 16-bit kernel for it."""
    upcast = x.to(torch.promote_types(x.dtype, torch.float32)) if x.ndim == 5 else x
    return torch_kernel("avg_pool", x)(upcast, *settings).to(x.dtype)


def _window_means(x: Tensor, window: Window) -> Tensor:
    """Return the mean of each window of `x`, which must be padded already."""
    if set(window.dilations) == {1}:
        return _average(x, window.kernel, window.strides)
    box_filter = x.new_full((x.shape[1], 1, *window.kernel), 1 / math.prod(window.kernel))
    return torch_kernel("conv", x)(x, box_filter, None, window.strides, 0, window.dilations, x.shape[1])


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    sizes = x.shape[2:]
    window, pool = Window.of(sizes, kernel_shape, strides, dilations, pads, auto_pad), torch_kernel("max_pool", x)
    if outputs == 1 and x.is_floating_point() and _torch_can_pad(window):
        return (pool(x, window.kernel, window.strides, window.before, window.dilations, bool(ceil_mode)),)
    after = window.end_padding(sizes, ceil=bool(ceil_mode))
    upcast = padded(x if x.is_floating_point() else x.float(), window.before, after, -math.inf)
    largest, indices = pool(upcast, window.kernel, window.strides, 0, window.dilations, return_indices=True)
    if outputs == 1:
        return (largest.to(x.dtype),)
    # ONNX's indices are into the whole flattened input, and torch's into one padded channel.
    flat_indices = torch.arange(x.numel(), device=x.device)
    if storage_order:
        flat_indices = flat_indices.reshape(*x.shape[:2], *sizes[::-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))
    flat_indices = padded(flat_indices.reshape(x.shape), window.before, after).flatten(2)
    return largest.to(x.dtype), flat_indices.gather(2, indices.flatten(2)).reshape(indices.shape)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    sizes = x.shape[2:]
    window = Window.of(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    fits = all(size >= kernel for size, kernel in zip(sizes, kernel_shape, strict=True))
    if fits and _torch_can_pad(window) and set(window.dilations) == {1}:
        return _average(x, window.kernel, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))
    # The extra padding for `ceil_mode` is never counted in the divisor.
    after = window.end_padding(sizes, ceil=bool(ceil_mode))
    counted = padded(x.new_ones(1, 1, *sizes), window.before, window.after, count_include_pad)
    counted = padded(counted, [0] * len(sizes), [end - pad for end, pad in zip(after, window.after, strict=True)])
    return _window_means(padded(x, window.before, after), window) / _window_means(counted, window)


@operator("LpPool")
def norm_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad,
    p: int,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    ceil_mode: int = 0,
) -> Tensor:
    window = Window.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    upcast = x.float() if x.dtype == torch.float16 else x
    powers = padded(upcast.abs() ** p, window.before, window.end_padding(x.shape[2:], ceil=bool(ceil_mode)))
    sums = _window_means(powers, window) * math.prod(kernel_shape)
    return power(sums, 1 / p).to(x.dtype)


@operator("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalLpPool")
def global_norm(x: Tensor, *, p: int) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    window = Window.of(x.shape[2:], kernel_shape, strides, None, pads)
    each = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    full_shape = shape or [*x.shape[:2], *((n - 1) * step + k - before - after for n, step, k, before, after in each)]
    return x.new_zeros(math.prod(full_shape)).scatter(0, indices.reshape(-1), x.reshape(-1)).reshape(full_shape)
