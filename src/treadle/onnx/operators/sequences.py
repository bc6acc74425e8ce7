"""Sequences, which are lists of values, and optionals, which are values or None."""

from typing import Any

import torch
from torch import Tensor

from treadle.onnx.graph import Graph
from treadle.onnx.registry import operator
from treadle.onnx.run import Run
from treadle.onnx.values import Known, Value, form_of, numbers_of


@operator("SequenceEmpty")
def empty(*, dtype: torch.dtype | None = None, run: Run) -> list[Value]:
    return []


@operator("SequenceConstruct")
def construct(*items: Value, run: Run) -> list[Value]:
    return list(items)


@operator("SequenceAt")
def at(items: list[Value], position: int, *, run: Run) -> Value:
    return items[position]


@operator("SequenceInsert")
def insert(items: list[Value], item: Value, position: int | None = None, *, run: Run) -> list[Value]:
    return [*items, item] if position is None else [*items[:position], item, *items[position:]]


@operator("SequenceErase")
def erase(items: list[Value], position: int | None = None, *, run: Run) -> list[Value]:
    items = list(items)
    del items[-1 if position is None else position]
    return items


@operator("SequenceLength", differentiable=False)
def length(items: list[Value], *, run: Run) -> Known:
    return Known.of(len(items), torch.int64)


@operator("SequenceMap")
def map_over(items: list[Value], *others: Value, body: Graph, run: Run) -> tuple[list[Value], ...]:
    columns = [other if isinstance(other, list) else [other] * len(items) for other in others]
    rows = [run.call(body, row) for row in zip(items, *columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(body.outputs)))


@operator("SplitToSequence")
def split(x: Value, sizes: Value = None, *, axis: int, keepdims: int, run: Run) -> list[Value]:
    if sizes is None:
        return run.apply(lambda tensor: list(tensor.split(1, axis) if keepdims else tensor.unbind(axis)), x)
    each = numbers_of(sizes) if form_of(sizes)[0] else numbers_of(sizes)[0]
    return run.apply(lambda tensor: list(tensor.split(each, axis)), x)


@operator("ConcatFromSequence")
def concat(items: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)


@operator("Optional", "OptionalGetElement")
def optional(x: Value = None, *, type: Any = None, run: Run) -> Value:
    return x


@operator("OptionalHasElement", differentiable=False)
def has_element(x: Value = None, *, run: Run) -> Known:
    return Known.of(x is not None, torch.bool)
