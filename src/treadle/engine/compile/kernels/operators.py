"""Convolution and max pooling of channels-last bfloat16 images in C++, fused with the elementwise work around them.

Images are [N, C, H, W]. Weights are float32, and are rounded to bfloat16 as they are packed. Channel counts must be
multiples of 16, except for a convolution's input that has no `scale` and gets no gradient. `padding` is (top, bottom,
left, right). With a per-channel `scale` and `shift`, an operator reads `x` as relu(x * scale + shift).

The operators that compute an input's gradient apply these steps to it in turn, each if its arguments are given:
1. Add `residual_grad`.
2. Zero it where `relu_input` is not positive, after any `scale` and `shift`. That is a ReLU's backward pass.
3. Compute `batch_norm.gradient_sums(gradient, bn_input, bn_mean)`, which is the operator's second result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.compile.kernels import native
from treadle.engine.compile.kernels.registry import native_op

LANES = 16
_ALIGNMENT = 64


def _contiguous(x: Tensor | None) -> Any:
    if x is None:
        return None
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Like `torch.empty`, but through NumPy: glibc does not reuse a freed block for torch's aligned allocations."""
    meta = torch.empty(shape, dtype=dtype, device="meta", memory_format=torch.channels_last)
    if like.is_meta:
        return meta
    memory = np.empty(meta.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + meta.nbytes]).view(dtype).as_strided(shape, meta.stride())


def _empty_with_sums(like: Tensor, shape: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return _empty(like, shape), like.new_empty((2, shape[1]), dtype=torch.float32)


def _output_size(x: Tensor, size: Sequence[int], stride: int, padding: Sequence[int]) -> list[int]:
    return [(x.shape[2 + axis] + sum(padding[2 * axis : 2 * axis + 2]) - size[axis]) // stride + 1 for axis in (0, 1)]


def _empty_conv(x: Tensor, weight: Tensor, stride: int, padding: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_with_sums(x, (len(x), len(weight), *_output_size(x, weight.shape[2:], stride, padding)))


def _empty_pool(x: Tensor, size: Sequence[int], stride: int, padding: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:2], *_output_size(x, size, stride, padding))
    return _empty(x, shape), _empty(x, shape, torch.uint8)


def _images(shape: Sequence[int], x: Tensor | None, scale: Tensor | None = None, shift: Tensor | None = None) -> Any:
    return native.Images(*map(native.address, (x, scale, shift)), shape[0], *shape[2:], shape[1])


def _window(size: Sequence[int], stride: int, padding: Sequence[int], output: Tensor) -> native.Window:
    return native.Window(*size[-2:], stride, padding[0], padding[2], *output.shape[2:])


def _input_gradient(name: str, shape: Sequence[int], window: native.Window, *tensors: Any) -> tuple[Tensor, Tensor]:
    grad_output, weight_or_argmax, residual_grad, relu_input, scale, shift, *bn_tensors = map(_contiguous, tensors)
    result, sums = _empty_with_sums(grad_output, shape)
    relu, bn = _images(shape, relu_input, scale, shift), map(native.address, bn_tensors)
    epilogue = native.GradientEpilogue(result.data_ptr(), native.address(residual_grad), relu, *bn)
    native.call(name, _images(grad_output.shape, grad_output), window, weight_or_argmax, epilogue, sums)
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
) -> tuple[Tensor, Tensor]:
    """Return the convolution, and its `batch_norm.moment_sums`."""
    x, weight, bias, scale, shift = map(_contiguous, (x, weight, bias, scale, shift))
    result, sums = _empty_conv(x, weight, stride, padding)
    window = _window(weight.shape, stride, padding, result)
    native.call("conv2d", _images(x.shape, x, scale, shift), window, weight, bias, len(weight), result, sums)
    return result, sums


@native_op(_empty_with_sums)
def conv2d_backward_input(
    grad_output: Tensor,
    input_shape: Sequence[int],
    weight: Tensor,
    stride: int,
    padding: Sequence[int],
    residual_grad: Tensor | None = None,
    relu_input: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    bn_input: Tensor | None = None,
    bn_mean: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tensors = grad_output, weight, residual_grad, relu_input, scale, shift, bn_input, bn_mean
    window = _window(weight.shape, stride, padding, grad_output)
    return _input_gradient("conv2d_backward_input", input_shape, window, *tensors)


@native_op(lambda x, shape, *_: _empty(x, shape, torch.float32))
def conv2d_backward_weight(
    x: Tensor,
    weight_shape: Sequence[int],
    grad_output: Tensor,
    stride: int,
    padding: Sequence[int],
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    x, grad, scale, shift = map(_contiguous, (x, grad_output, scale, shift))
    result, window = _empty(x, weight_shape, torch.float32), _window(weight_shape, stride, padding, grad)
    native.call("conv2d_backward_weight", _images(x.shape, x, scale, shift), window, _images(grad.shape, grad), result)
    return result


@native_op(_empty_pool)
def max_pool2d(
    x: Tensor,
    size: Sequence[int],
    stride: int,
    padding: Sequence[int],
    pad_value: float,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the maxima, and the uint8 index of each within its window, which may have at most 256 pixels."""
    x, scale, shift = map(_contiguous, (x, scale, shift))
    result, argmax = _empty_pool(x, size, stride, padding)
    window = _window(size, stride, padding, result)
    native.call("max_pool2d", _images(x.shape, x, scale, shift), window, pad_value, result, argmax)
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
    relu_input: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    bn_input: Tensor | None = None,
    bn_mean: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tensors = grad_output, argmax, residual_grad, relu_input, scale, shift, bn_input, bn_mean
    return _input_gradient("max_pool2d_backward", input_shape, _window(size, stride, padding, grad_output), *tensors)


@native_op(lambda x, *_: _empty(x, x.shape))
def scale_shift_add(
    x: Tensor, scale: Tensor, shift: Tensor, other: Tensor | None, other_scale: Tensor | None, relu: bool
) -> Tensor:
    """Return x * scale + shift + other * other_scale. Unlike in the other operators, the ReLU is optional."""
    x, scale, shift, other, other_scale = map(_contiguous, (x, scale, shift, other, other_scale))
    result = _empty(x, x.shape)
    native.call("scale_shift_add", _images(x.shape, x, scale, shift), other, other_scale, relu, result)
    return result
