"""Convolution and max pooling of channels-last bfloat16 images, which also do the cheap work on either side.

Images are [N, C, H, W]. Weights are float32, and are rounded to bfloat16 as they are packed. The channels must be a
multiple of 16, but for a convolution's input that has no gain and gets no gradient. `padding` is above, below, left and
right. An image with a `gain` and an `offset` stands for relu(image * gain + offset).

An input's gradient has `addend` added, and is then zeroed where `gate` is not positive. It comes with its
`norm.gradient_sums` against `normed` and `mean`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.compile.kernels import native
from treadle.engine.compile.kernels.registry import kernel

LANES = 16
_ALIGNMENT = 64


def _dense(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return tensor.contiguous(memory_format=torch.channels_last if tensor.ndim == 4 else torch.contiguous_format)


def _blank(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """torch asks glibc for aligned memory, which never fits the hole that a tensor of the same size has left."""
    blank = torch.empty(shape, dtype=dtype, device="meta", memory_format=torch.channels_last)
    if like.is_meta:
        return blank
    memory = np.empty(blank.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + blank.nbytes]).view(dtype).as_strided(shape, blank.stride())


def _blank_with_sums(like: Tensor, shape: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return _blank(like, shape, torch.bfloat16), like.new_empty((2, shape[1]), dtype=torch.float32)


def _places(x: Tensor, size: Sequence[int], stride: int, padding: Sequence[int]) -> list[int]:
    return [(x.shape[2 + axis] + sum(padding[2 * axis : 2 * axis + 2]) - size[axis]) // stride + 1 for axis in (0, 1)]


def _blank_convolved(x: Tensor, weights: Tensor, stride: int, padding: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return _blank_with_sums(x, (len(x), len(weights), *_places(x, weights.shape[2:], stride, padding)))


def _blank_pooled(
    x: Tensor, size: Sequence[int], stride: int, padding: Sequence[int], *_: Any
) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:2], *_places(x, size, stride, padding))
    return _blank(x, shape, torch.bfloat16), _blank(x, shape, torch.uint8)


def _images(shape: Sequence[int], x: Tensor | None, gain: Tensor | None = None, offset: Tensor | None = None) -> Any:
    return native.Images(*map(native.address, (x, gain, offset)), shape[0], *shape[2:], shape[1])


def _window(size: Sequence[int], stride: int, padding: Sequence[int], result: Tensor) -> native.Window:
    return native.Window(*size[-2:], stride, padding[0], padding[2], *result.shape[2:])


def _gradient(
    name: str, incoming: Tensor, shape: Sequence[int], window: native.Window, operand: Tensor, *rest: Tensor | None
) -> tuple[Tensor, Tensor]:
    incoming, operand, addend, gate, gain, offset, normed, mean = map(_dense, (incoming, operand, *rest))
    result, sums = _blank_with_sums(incoming, shape)
    finish = native.FinishGradient(
        *map(native.address, (result, addend)), _images(shape, gate, gain, offset), *map(native.address, (normed, mean))
    )
    native.call(name, _images(incoming.shape, incoming), window, operand, finish, sums)
    return result, sums


@kernel(_blank_convolved)
def convolve(
    x: Tensor,
    weights: Tensor,
    stride: int,
    padding: Sequence[int],
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the convolution, and its `norm.moments`."""
    x, weights, bias, gain, offset = map(_dense, (x, weights, bias, gain, offset))
    result, sums = _blank_convolved(x, weights, stride, padding)
    window = _window(weights.shape, stride, padding, result)
    native.call("convolve", _images(x.shape, x, gain, offset), window, weights, bias, len(weights), result, sums)
    return result, sums


@kernel(_blank_with_sums)
def to_input(
    incoming: Tensor,
    shape: Sequence[int],
    weights: Tensor,
    stride: int,
    padding: Sequence[int],
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    gain: Tensor | None = None,
    offset: Tensor | None = None,
    normed: Tensor | None = None,
    mean: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of a convolution's input of this shape."""
    window = _window(weights.shape, stride, padding, incoming)
    return _gradient("to_input", incoming, shape, window, weights, addend, gate, gain, offset, normed, mean)


@kernel(lambda x, shape, *_: _blank(x, shape, torch.float32))
def to_weights(
    x: Tensor,
    shape: Sequence[int],
    incoming: Tensor,
    stride: int,
    padding: Sequence[int],
    gain: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """Return the gradient of a convolution's weights of this shape."""
    x, incoming, gain, offset = map(_dense, (x, incoming, gain, offset))
    result, window = _blank(x, shape, torch.float32), _window(shape, stride, padding, incoming)
    native.call("to_weights", _images(x.shape, x, gain, offset), window, _images(incoming.shape, incoming), result)
    return result


@kernel(_blank_pooled)
def max_pool(
    x: Tensor,
    size: Sequence[int],
    stride: int,
    padding: Sequence[int],
    fill: float,
    gain: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the maxima over padding of the value `fill`, and the place of each in its window of at most 256 pixels."""
    x, gain, offset = map(_dense, (x, gain, offset))
    result, choices = _blank_pooled(x, size, stride, padding)
    window = _window(size, stride, padding, result)
    native.call("max_pool", _images(x.shape, x, gain, offset), window, fill, result, choices)
    return result, choices


@kernel(_blank_with_sums)
def unpool(
    incoming: Tensor,
    shape: Sequence[int],
    choices: Tensor,
    size: Sequence[int],
    stride: int,
    padding: Sequence[int],
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    gain: Tensor | None = None,
    offset: Tensor | None = None,
    normed: Tensor | None = None,
    mean: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of a max pool's input of this shape."""
    window = _window(size, stride, padding, incoming)
    return _gradient("unpool", incoming, shape, window, choices, addend, gate, gain, offset, normed, mean)


@kernel(lambda x, *_: _blank(x, x.shape, torch.bfloat16))
def combine(
    x: Tensor, gain: Tensor, offset: Tensor, other: Tensor | None, other_gain: Tensor | None, rectify: bool
) -> Tensor:
    """Return x * gain + offset + other * other_gain, through a ReLU only if `rectify`."""
    x, gain, offset, other, other_gain = map(_dense, (x, gain, offset, other, other_gain))
    result = _blank(x, x.shape, torch.bfloat16)
    native.call("combine", _images(x.shape, x, gain, offset), other, other_gain, rectify, result)
    return result
