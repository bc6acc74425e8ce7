"""Convolution and max pooling of channels-last images in C++, fused with the elementwise work around them.

Images are [N, C, H, W], in float32 or bfloat16. Weights are float32, and are rounded to the images' dtype as they are
packed. A weight with one input channel, on an image with more, is depthwise. Channel counts must suit
`native.target_for`, except for a convolution's input that has no `scale` and gets no gradient. `padding` is (top,
bottom, left, right). With a per-channel `scale` and `shift`, an operator reads `x` as activation(x * scale + shift).

The operators that compute an input's gradient apply these steps to it in turn, each if its arguments are given:
1. Add `residual_grad`.
2. Multiply it by the activation's derivative at `activation_input`, after any `scale` and `shift`.
3. Compute `batch_norm.gradient_sums(gradient, bn_input, bn_mean)`, which is the operator's second result.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.compile.kernels import algorithms, native
from treadle.engine.compile.kernels.registry import native_op

_ALIGNMENT = 64


class Activation(enum.IntEnum):
    """Mirrors the enum in cpp/activations.h."""

    IDENTITY, RELU, RELU6, SILU, HARD_SWISH, GELU, TANH_GELU = range(7)


def _contiguous(x: Tensor | None) -> Any:
    if x is None:
        return None
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)


def empty_images(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Like `torch.empty`, but through NumPy: glibc does not reuse a freed block for torch's aligned allocations."""
    dtype, (_, channels, height, width) = dtype or like.dtype, shape
    strides = height * width * channels, 1, width * channels, channels
    if like.is_meta:
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    size = math.prod(shape)
    memory = np.empty(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    flat = torch.frombuffer(memory, dtype=dtype, count=size, offset=-memory.ctypes.data % _ALIGNMENT)
    return flat.as_strided(shape, strides)


def _filters(target: Any, kernel: str, weight: Tensor, window: native.Window) -> Tensor:
    """Return the weight in a layout that the kernel reads, and note in `window` which that is."""
    if weight.is_contiguous(memory_format=torch.channels_last) or not weight.is_contiguous():
        return _contiguous(weight)
    if kernel == "conv2d" or (kernel == "conv2d_backward_input" and window.stride == 1):
        window.taps_last = True
        return weight
    result = empty_images(weight, weight.shape)  # This is several times as fast as `_contiguous`.
    native.call(target, "transpose_each", weight, result, *weight.shape[:2], weight.shape[2:].numel())
    return result


def _zero_sums(like: Tensor, channels: int) -> Tensor:
    return like.new_zeros((2, channels), dtype=torch.float64)


def _empty_with_sums(like: Tensor, shape: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return empty_images(like, shape), _zero_sums(like, shape[1])


def _output_size(x: Tensor, size: Sequence[int], stride: int, padding: Sequence[int]) -> list[int]:
    return [(x.shape[2 + axis] + sum(padding[2 * axis : 2 * axis + 2]) - size[axis]) // stride + 1 for axis in (0, 1)]


def _empty_conv(x: Tensor, weight: Tensor, stride: int, padding: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_with_sums(x, (len(x), len(weight), *_output_size(x, weight.shape[2:], stride, padding)))


def _empty_pool(x: Tensor, size: Sequence[int], stride: int, padding: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:2], *_output_size(x, size, stride, padding))
    return empty_images(x, shape), empty_images(x, shape, torch.uint8)


def _images(
    shape: Sequence[int],
    x: Tensor | None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: int = 0,
) -> native.Images:
    return native.Images(*map(native.address, (x, scale, shift)), shape[0], *shape[2:], shape[1], activation)


def _window(size: Sequence[int], stride: int, padding: Sequence[int], output: Tensor) -> native.Window:
    return native.Window(*size[-2:], stride, padding[0], padding[2], *output.shape[2:])


def _input_gradient(
    target: Any, name: str, grad_output: Tensor, shape: Sequence[int], operands: Sequence[Any], *steps: Any
) -> tuple[Tensor, Tensor]:
    """Call a kernel that ends in a `GradientEpilogue`. `steps` are an operator's arguments from `residual_grad` on."""
    residual_grad, activation_input, scale, shift, activation, *bn_tensors = (
        step if isinstance(step, int) else _contiguous(step) for step in steps
    )
    grad, (result, sums) = _contiguous(grad_output), _empty_with_sums(grad_output, shape)
    activated, bn = _images(shape, activation_input, scale, shift, activation), map(native.address, bn_tensors)  # type: ignore[arg-type]
    epilogue = native.GradientEpilogue(native.address(result), native.address(residual_grad), activated, *bn)  # type: ignore[arg-type]
    native.call(target, name, _images(grad.shape, grad), *operands, epilogue, sums)
    return result, sums


@native_op(_empty_conv)
def conv2d(
    x: Tensor,
    weight: Tensor,
    stride: int,
    padding: Sequence[int],
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return the convolution, and its `batch_norm.moment_sums`."""
    x, bias, scale, shift = map(_contiguous, (x, bias, scale, shift))
    result, sums = _empty_conv(x, weight, stride, padding)
    window = _window(weight.shape, stride, padding, result)
    target, name = algorithms.choose("", result, weight.shape, stride, x.shape[1], fused=scale is not None)
    weight, images = _filters(target, name, weight, window), _images(x.shape, x, scale, shift, activation)
    native.call(target, name, images, window, weight, bias, len(weight), result, sums)
    return result, sums


@native_op(_empty_with_sums)
def conv2d_backward_input(
    grad_output: Tensor,
    input_shape: Sequence[int],
    weight: Tensor,
    stride: int,
    padding: Sequence[int],
    residual_grad: Tensor | None = None,
    activation_input: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: int = 0,
    bn_input: Tensor | None = None,
    bn_mean: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    steps = residual_grad, activation_input, scale, shift, activation, bn_input, bn_mean
    target, name = algorithms.choose("_backward_input", grad_output, weight.shape, stride, input_shape[1])
    window = _window(weight.shape, stride, padding, grad_output)
    operands = window, _filters(target, name, weight, window)
    return _input_gradient(target, name, grad_output, input_shape, operands, *steps)


def _empty_weight(x: Tensor, shape: Sequence[int], *rest: Any) -> Tensor:
    weight, contiguous = empty_images(x, shape, torch.float32), len(rest) > 6 and rest[6]
    return weight.as_strided(shape, [math.prod(shape[axis + 1 :]) for axis in range(4)]) if contiguous else weight


@native_op(_empty_weight)
def conv2d_backward_weight(
    x: Tensor,
    weight_shape: Sequence[int],
    grad_output: Tensor,
    stride: int,
    padding: Sequence[int],
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: int = 0,
    contiguous: bool = False,
) -> Tensor:
    """Return the float32 gradient, in channels_last unless `contiguous`."""
    x, grad, scale, shift = map(_contiguous, (x, grad_output, scale, shift))
    result, window = empty_images(x, weight_shape, torch.float32), _window(weight_shape, stride, padding, grad)
    target, name = algorithms.choose(
        "_backward_weight", grad, weight_shape, stride, x.shape[1], fused=scale is not None
    )
    native.call(target, name, _images(x.shape, x, scale, shift, activation), window, _images(grad.shape, grad), result)
    if not contiguous:
        return result
    filters, channels, height, width = weight_shape
    native.call(target, "transpose_each", result, result, filters, height * width, channels)
    return result.as_strided(weight_shape, (channels * height * width, height * width, width, 1))


def _target(x: Tensor) -> Any:
    return native.target_for(x.dtype, x.shape[1])


@native_op(_empty_pool)
def max_pool2d(
    x: Tensor,
    size: Sequence[int],
    stride: int,
    padding: Sequence[int],
    pad_value: float,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return the maxima, and the uint8 index of each within its window, which may have at most 256 pixels."""
    x, scale, shift = map(_contiguous, (x, scale, shift))
    result, argmax = _empty_pool(x, size, stride, padding)
    images, window = _images(x.shape, x, scale, shift, activation), _window(size, stride, padding, result)
    native.call(_target(x), "max_pool2d", images, window, pad_value, result, argmax)
    return result, argmax


@native_op(_empty_with_sums)
def max_pool2d_backward(
    grad_output: Tensor,
    input_shape: Sequence[int],
    argmax: Tensor,
    size: Sequence[int],
    stride: int,
    padding: Sequence[int],
    residual_grad: Tensor | None = None,
    activation_input: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: int = 0,
    bn_input: Tensor | None = None,
    bn_mean: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    steps = residual_grad, activation_input, scale, shift, activation, bn_input, bn_mean
    operands = _window(size, stride, padding, grad_output), _contiguous(argmax)
    return _input_gradient(_target(grad_output), "max_pool2d_backward", grad_output, input_shape, operands, *steps)


@native_op(lambda grad_output, *_: _empty_with_sums(grad_output, grad_output.shape))
def finish_gradient(
    grad_output: Tensor,
    residual_grad: Tensor | None = None,
    activation_input: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: int = 0,
    bn_input: Tensor | None = None,
    bn_mean: Tensor | None = None,
    gate: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply the three steps to a gradient from elsewhere, or to `gradient * gate + offset`, both [N, C, 1, 1]."""
    steps = residual_grad, activation_input, scale, shift, activation, bn_input, bn_mean
    return _input_gradient(
        _target(grad_output),
        "finish_gradient",
        grad_output,
        grad_output.shape,
        (_contiguous(gate), _contiguous(offset)),
        *steps,
    )


@native_op(lambda x, *_: _zero_sums(x, x.shape[1]))
def channel_sums(x: Tensor, bn_input: Tensor | None = None, bn_mean: Tensor | None = None) -> Tensor:
    """Return `batch_norm.moment_sums(x)`, or with the other two arguments `batch_norm.gradient_sums`."""
    x, bn_input, bn_mean = map(_contiguous, (x, bn_input, bn_mean))
    native.call(_target(x), "channel_sums", _images(x.shape, x), bn_input, bn_mean, sums := _zero_sums(x, x.shape[1]))
    return sums


@native_op(lambda x, *_: empty_images(x, x.shape))
def scale_shift_add(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    other: Tensor | None = None,
    other_scale: Tensor | None = None,
    activation: int = 0,
) -> Tensor:
    """Return activation(x * scale + shift + other * other_scale)."""
    return _scale_shift_add(empty_images(x, x.shape), x, scale, shift, other, other_scale, activation)


def scale_shift_add_to_other(x: Tensor, scale: Tensor, shift: Tensor, other: Tensor, *rest: Any) -> Tensor:
    """`scale_shift_add` that overwrites a channels-last `other`, which saves a quarter of the memory traffic."""
    return _scale_shift_add(other, x, scale, shift, other, *rest)


def _scale_shift_add(
    result: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    other: Tensor | None,
    other_scale: Tensor | None = None,
    activation: int = 0,
) -> Tensor:
    x, scale, shift, other, other_scale = map(_contiguous, (x, scale, shift, other, other_scale))
    native.call(
        _target(x), "scale_shift_add", _images(x.shape, x, scale, shift, activation), other, other_scale, result
    )
    return result


def _vectors(name: str, sums: Tensor, count: int, weight: Tensor | None, *rest: Any) -> Sequence[Tensor]:
    operands = [_contiguous(x) if isinstance(x, Tensor) else x for x in (weight, *rest)]
    channels, sums = sums.shape[1], sums.contiguous()
    result = sums.new_empty((5, channels), dtype=torch.float32)
    native.call(native.target_for(torch.float32), name, sums, count, channels, result, *operands)
    return result.unbind()


def forward_vectors(
    sums: Tensor, count: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Sequence[Tensor]:
    """`batch_norm.forward_vectors` in one call, for float32 vectors."""
    return _vectors("forward_vectors", sums, count, weight, bias, float(eps))


def backward_vectors(sums: Tensor, count: int, weight: Tensor | None, mean: Tensor, invstd: Tensor) -> Sequence[Tensor]:
    """`batch_norm.backward_vectors` in one call, for float32 vectors."""
    return _vectors("backward_vectors", sums, count, weight, mean, invstd)


@native_op(lambda x, *_: x.new_empty(x.shape[:2]))
def pixel_sums(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, activation: int, other: Tensor | None, multiplier: float
) -> Tensor:
    """Return `multiplier` times the sum over each image's pixels of `x`, or of `x * other`, as [N, C]."""
    x, scale, shift, other = map(_contiguous, (x, scale, shift, other))
    images, result = _images(x.shape, x, scale, shift, activation), x.new_empty(x.shape[:2])
    native.call(_target(x), "pixel_sums", images, other, float(multiplier), result)
    return result


@native_op(lambda x, *_: empty_images(x, x.shape))
def apply_gate(x: Tensor, scale: Tensor | None, shift: Tensor | None, activation: int, gate: Tensor) -> Tensor:
    """Return `x` times a `gate` of shape [N, C, 1, 1]."""
    x, scale, shift, gate = map(_contiguous, (x, scale, shift, gate))
    native.call(
        _target(x),
        "apply_gate",
        _images(x.shape, x, scale, shift, activation),
        gate,
        result := empty_images(x, x.shape),
    )
    return result
