"""Gather, scatter and the other operators that take indices."""

import math
from typing import Literal

import torch
from torch import Tensor

from treadle.onnx.registry import operator

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def _wrap_negative(indices: Tensor, length: int) -> Tensor:
    """Add `length` to negative indices. A modulo would hide out-of-range indices, for which torch must raise."""
    indices = indices.long()
    return indices.where(indices >= 0, indices + length)


def _along(axis: int, ndim: int, vector: Tensor) -> Tensor:
    """Reshape `vector` to `ndim` axes, all of size 1 except `axis`."""
    return vector.reshape([-1 if other == axis % ndim else 1 for other in range(ndim)])


@operator("Gather")
def gather(x: Tensor, indices: Tensor | float, *, axis: int) -> Tensor:
    if not isinstance(indices, Tensor):
        return x.select(axis, int(indices))
    axis = range(x.ndim)[axis]
    picked = x.index_select(axis, _wrap_negative(indices, x.shape[axis]).reshape(-1))
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _wrap_negative(indices, x.shape[axis]))


@operator("GatherND")
def gather_slices(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [_along(axis, indices.ndim - 1, torch.arange(x.shape[axis], device=x.device)) for axis in range(batch_dims)]
    return torch.ops.aten.index(x, [*batch, *indices.long().unbind(-1)])


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: _Reduction = "none"
) -> Tensor:
    indices, updates = _wrap_negative(indices, x.shape[axis]), updates.to(x.dtype)
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    names = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}
    return x.scatter_reduce(axis, indices, updates, names[reduction])


@operator("ScatterND")
def scatter_slices(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: _Reduction = "none") -> Tensor:
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    rows = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    # Look the flat row indices up instead of computing them, so that each axis gets a bounds check.
    numbers = torch.arange(len(rows), device=x.device).reshape(x.shape[:depth])
    chosen = gather_slices(numbers, indices).reshape(count, 1) if depth else indices.new_zeros(count, 1)
    updates = updates.reshape(count, rows.shape[1])
    return scatter_elements(rows, chosen.expand_as(updates), updates, axis=0, reduction=reduction).reshape(x.shape)


@operator("TensorScatter")
def write_to_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: Literal["linear", "circular"]
) -> Tensor:
    positions = _along(axis, cache.ndim, torch.arange(update.shape[axis], device=cache.device))
    positions = positions if starts is None else positions + _along(0, cache.ndim, starts)
    positions = positions % cache.shape[axis] if mode == "circular" else positions
    return cache.scatter(axis, positions.expand(update.shape), update.to(cache.dtype))


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    times = _along(time_axis, x.ndim, torch.arange(x.shape[time_axis], device=x.device))
    lengths = _along(batch_axis, x.ndim, lengths.long())
    return x.gather(time_axis, torch.where(times < lengths, lengths - 1 - times, times).expand(x.shape))


@operator("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int) -> Tensor:
    classes = _along(axis, indices.ndim + 1, torch.arange(depth, device=indices.device))
    return torch.where(_wrap_negative(indices, depth).unsqueeze(axis) == classes, values[1], values[0])


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.reshape(-1) if axis is None else x).index_select(axis or 0, condition.nonzero().reshape(-1))


@operator("NonZero", differentiable=False)
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@operator("Unique", differentiable=False)
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    values, inverse, counts = torch.unique(x.detach(), return_inverse=True, return_counts=True, dim=axis)
    positions = torch.arange(len(inverse), device=x.device)
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, positions, "amin", include_self=False)
    if sorted:
        return values, first, inverse, counts
    order = first.argsort()
    return values.index_select(axis, order), first[order], order.argsort()[inverse], counts[order]
