"""Operators that read only a tensor's shape or dtype. Their results start the constant folding."""

import functools
import math

import torch

from treadle.onnx.interpreter import Interpreter
from treadle.onnx.registry import operator
from treadle.onnx.values import Static, Value, shape_and_dtype


@operator("Shape", differentiable=False)
def shape(data: Value, *, start: int = 0, end: int | None = None, interp: Interpreter) -> Static:
    return _integers(shape_and_dtype(data)[0][start:end])


@operator("Size", differentiable=False)
def size(data: Value, *, interp: Interpreter) -> Static:
    return _integers(math.prod(shape_and_dtype(data)[0]))


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", interp: Interpreter) -> Value:
    """`saturate` and `round_mode` are for 8-bit floats, which are refused at load."""
    dtype = shape_and_dtype(like)[1]
    return interp.apply(lambda tensor: tensor.to(dtype if isinstance(x, Static) else interp.materialize(dtype)), x)


@functools.lru_cache(maxsize=4096)
def _integers(content: int | tuple[int, ...]) -> Static:
    """Return a cached `Static`, so that an unchanged shape is the same object and hits `Node.folded` in later nodes."""
    return Static.of(content, torch.int64)
