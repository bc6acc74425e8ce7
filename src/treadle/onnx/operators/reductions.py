"""Reductions, cumulative sums and products, ArgMax, ArgMin and TopK."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from treadle.onnx.registry import operator

_Reduce = Callable[[Tensor, list[int]], Tensor]


def _reduction(name: str, reduce: _Reduce) -> None:
    @operator(name)
    def apply(x: Tensor, axes: list[int] | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = sorted({range(x.ndim)[axis] for axis in axes or ([] if noop_with_empty_axes else range(x.ndim))})
        # torch reads an empty list as all axes, so a no-op reduces a new axis of size 1.
        result = (reduce(x, chosen) if chosen else reduce(x.unsqueeze(0), [0])).to(x.dtype)
        return result.reshape([1 if axis in chosen else n for axis, n in enumerate(x.shape)]) if keepdims else result


def _float(x: Tensor) -> Tensor:
    """Upcast, because a float16 sum can overflow even if the final result fits."""
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x.double()


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis)
    return x


def _extreme(reduce: _Reduce, *, largest: bool) -> _Reduce:
    def apply(x: Tensor, axes: list[int]) -> Tensor:
        if all(x.shape[axis] for axis in axes):
            return reduce(x, axes)
        if x.is_floating_point():
            low, high = -math.inf, math.inf
        else:
            low, high = (False, True) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        return x.new_full([n for axis, n in enumerate(x.shape) if axis not in axes], low if largest else high)

    return apply


_reduction("ReduceSum", torch.sum)
_reduction("ReduceMean", lambda x, axes: _float(x).mean(axes))
_reduction("ReduceProd", _product)
_reduction("ReduceMax", _extreme(torch.amax, largest=True))
_reduction("ReduceMin", _extreme(torch.amin, largest=False))
_reduction("ReduceL1", lambda x, axes: x.abs().sum(axes))
_reduction("ReduceL2", lambda x, axes: torch.linalg.vector_norm(_float(x), dim=axes))
_reduction("ReduceSumSquare", lambda x, axes: x.square().sum(axes))
_reduction("ReduceLogSum", lambda x, axes: _float(x).sum(axes).log())
_reduction("ReduceLogSumExp", lambda x, axes: _float(x).logsumexp(axes))


def _arg_extreme(name: str, find: Callable[[Tensor, int, bool], Tensor]) -> None:
    @operator(name, differentiable=False)
    def apply(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))


_arg_extreme("ArgMax", torch.argmax)
_arg_extreme("ArgMin", torch.argmin)


def _cumulative(name: str, accumulate: Callable[..., Tensor], neutral: int) -> None:
    @operator(name)
    def apply(x: Tensor, axis: int, *, exclusive: Literal[0, 1], reverse: Literal[0, 1]) -> Tensor:
        x = x.flip(axis) if reverse else x
        if exclusive and x.shape[axis]:
            x = torch.cat([torch.full_like(x.narrow(axis, 0, 1), neutral), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        result = accumulate(x, axis, dtype=x.dtype)
        return result.flip(axis) if reverse else result


_cumulative("CumSum", torch.cumsum, 0)
_cumulative("CumProd", torch.cumprod, 1)


@operator("TopK")
def top_k(x: Tensor, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Use a stable sort, because ONNX breaks ties by position and `torch.topk` does not. This suits `sorted=0` too."""
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)
