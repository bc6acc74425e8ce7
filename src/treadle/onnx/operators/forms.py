"""Operators that look at a tensor's shape or type, and never at its content. Folding starts from these."""

import functools
import math

import torch

from treadle.onnx.registry import operator
from treadle.onnx.run import Run
from treadle.onnx.values import Known, Value, form_of


@operator("Shape", differentiable=False)
def shape(data: Value, *, start: int = 0, end: int | None = None, run: Run) -> Known:
    return _integers(form_of(data)[0][start:end])


@operator("Size", differentiable=False)
def size(data: Value, *, run: Run) -> Known:
    return _integers(math.prod(form_of(data)[0]))


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", run: Run) -> Value:
    """The two attributes are for 8-bit floats, which are refused at load."""
    dtype = form_of(like)[1]
    return run.apply(lambda tensor: tensor.to(dtype if isinstance(x, Known) else run.operand(dtype)), x)


@functools.lru_cache(maxsize=4096)
def _integers(content: int | tuple[int, ...]) -> Known:
    """Equal shapes give the same object, so that the nodes after them reuse their results."""
    return Known.of(content, torch.int64)
