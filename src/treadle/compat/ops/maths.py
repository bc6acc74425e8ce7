"""Arithmetic, reductions and linear algebra."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.compat.dtypes import to_torch
from treadle.compat.ops.symbolic import Function, op
from treadle.compat.tensors import convert, convert_pair, int_list

_ONLY_IN_MATH = {
    *("ceil", "divide_no_nan", "erf", "expm1", "floordiv", "floormod", "is_finite", "is_inf", "is_nan", "log", "log1p"),
    *("mod", "reciprocal", "reduce_std", "reduce_variance", "rsqrt", "squared_difference"),
}


def _math_op(name: str) -> Callable[[Function], Function]:
    return op(f"math.{name}") if name in _ONLY_IN_MATH else op(f"math.{name}", name)


def _unary(function: Callable[[Tensor], Tensor]) -> Function:
    return lambda x: function(convert(x))


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda x, y: function(*convert_pair(x, y))


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Function:
    def reduce(input_tensor: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
        x = convert(input_tensor)
        axes = list(range(x.ndim)) if axis is None else int_list(axis)
        # For an empty list of axes, TensorFlow reduces none, but torch would reduce all.
        return (function(x, axes, keepdims) if axes else function(x[None], [0], False)).to(x.dtype)

    return reduce


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x.double() / y if x.dtype in (torch.int32, torch.int64) and not y.is_floating_point() else x / y


def _divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    return (x / y.where(y != 0, 1)).where(y != 0, 0)


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdims)
    return x.sum(axes, keepdims).div(math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    kept = functools.reduce(lambda x, axis: x.prod(axis, keepdim=True), axes, x)
    return kept if keepdims else kept.squeeze(axes)


_UNARY: dict[str, Any] = {
    **{name: getattr(torch, name) for name in ("abs", "acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "exp")},
    **{name: getattr(torch, name) for name in ("expm1", "floor", "log", "log1p", "logical_not", "negative", "round")},
    **{name: getattr(torch, name) for name in ("reciprocal", "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "tan")},
    **{"is_finite": torch.isfinite, "is_inf": torch.isinf, "is_nan": torch.isnan},
}
_BINARY: dict[str, Any] = {
    **{name: getattr(torch, name) for name in ("add", "subtract", "multiply", "pow", "logical_and", "logical_or")},
    **{name: getattr(torch, name) for name in ("not_equal", "less", "less_equal", "greater", "greater_equal")},
    **{"equal": torch.eq, "floordiv": torch.floor_divide, "floormod": torch.remainder, "mod": torch.remainder},
    **{"divide": _divide, "truediv": _divide, "divide_no_nan": _divide_no_nan},
    "squared_difference": lambda x, y: (x - y).square(),
    # On a tie TensorFlow sends the whole gradient to x, whereas `torch.maximum` splits it in half.
    "maximum": lambda x, y: x.where((x >= y) | x.isnan(), y),
    "minimum": lambda x, y: x.where((x <= y) | x.isnan(), y),
}
_REDUCTIONS: dict[str, Any] = {
    **{"sum": torch.sum, "mean": _mean, "prod": _product, "max": torch.amax, "min": torch.amin},
    **{"any": torch.any, "all": torch.all, "logsumexp": torch.logsumexp},
    "std": lambda x, axes, keepdims: x.std(axes, correction=0, keepdim=keepdims),
    "variance": lambda x, axes, keepdims: x.var(axes, correction=0, keepdim=keepdims),
}
for _name, _function in _UNARY.items():
    _math_op(_name)(_unary(_function))
for _name, _function in _BINARY.items():
    _math_op(_name)(_binary(_function))
for _name, _function in _REDUCTIONS.items():
    _math_op(f"reduce_{_name}")(_reduction(_function))

_sum = _reduction(torch.sum)


@_math_op("add_n")
def add_n(inputs: Sequence[Any]) -> Tensor:
    return functools.reduce(torch.add, map(convert, inputs))


@_math_op("argmax")
def argmax(input: Any, axis: Any = None, output_type: Any = "int64") -> Tensor:
    return (convert(input) * 1).argmax(int(axis or 0)).to(to_torch(output_type))


@_math_op("argmin")
def argmin(input: Any, axis: Any = None, output_type: Any = "int64") -> Tensor:
    return (convert(input) * 1).argmin(int(axis or 0)).to(to_torch(output_type))


@_math_op("cumsum")
def cumsum(x: Any, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    x = convert(x).movedim(axis, 0)
    x = x.flip(0) if reverse else x
    sums = (torch.cat([torch.zeros_like(x[:1]), x[:-1]]) if exclusive else x).cumsum(0, dtype=x.dtype)
    return (sums.flip(0) if reverse else sums).movedim(0, axis)


@op("math.count_nonzero")
def count_nonzero(input: Any, axis: Any = None, keepdims: bool = False, dtype: Any = "int64") -> Tensor:
    return _sum(convert(convert(input) != 0, dtype), axis, keepdims)


@op("math.l2_normalize", "nn.l2_normalize", "linalg.l2_normalize")
def l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Tensor:
    x = convert(x)
    return x * _sum(x.square(), axis, True).clamp(min=epsilon).rsqrt()


@op("linalg.matmul", "matmul")
def matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a, b = convert_pair(a, b)
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


@op("tensordot", "linalg.tensordot")
def tensordot(a: Any, b: Any, axes: Any) -> Tensor:
    return torch.tensordot(*convert_pair(a, b), axes if isinstance(axes, int) else list(map(int_list, axes)))


@op("einsum", "linalg.einsum")
def einsum(equation: str, *inputs: Any) -> Tensor:
    return torch.einsum(equation, *map(convert, inputs))


@op("norm", "linalg.norm")
def norm(tensor: Any, ord: Any = "euclidean", axis: Any = None, keepdims: bool | None = None) -> Tensor:
    order = 2 if ord in ("euclidean", "fro") else ord
    if isinstance(axis, (list, tuple)) and len(axis) == 2 and not isinstance(ord, str):
        return torch.linalg.matrix_norm(convert(tensor), order, axis, bool(keepdims))
    return torch.linalg.vector_norm(convert(tensor), order, axis, bool(keepdims))


@op("linalg.global_norm")
def global_norm(t_list: Sequence[Any]) -> Tensor:
    return add_n([convert(t).square().sum() for t in t_list if t is not None]).sqrt()


@op("clip_by_value")
def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any) -> Tensor:
    t = convert(t)
    return t.clamp(convert(clip_value_min, t.dtype), convert(clip_value_max, t.dtype))


@op("clip_by_norm")
def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None) -> Tensor:
    t, clip_norm = convert_pair(t, clip_norm)
    return t * clip_norm / torch.linalg.vector_norm(t, 2, axes, keepdim=True).maximum(clip_norm)


@op("clip_by_global_norm")
def clip_by_global_norm(t_list: Sequence[Any], clip_norm: Any, use_norm: Any = None) -> tuple[list[Any], Tensor]:
    size, limit = convert_pair(global_norm(t_list) if use_norm is None else use_norm, clip_norm)
    scale = (limit / size.maximum(limit)).where(size.isfinite(), math.nan)
    return [None if t is None else convert(t) * scale for t in t_list], size
