"""Sequences, which are lists of values, and optionals, which are values or None."""

from typing import Any

import torch
from torch import Tensor

from treadle.onnx.graph import Graph
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.registry import operator
from treadle.onnx.values import Static, Value, numbers_of, shape_and_dtype


@operator("SequenceEmpty")
def empty(*, dtype: torch.dtype | None = None, interp: Interpreter) -> list[Value]:
    return []


@operator("SequenceConstruct")
def construct(*items: Value, interp: Interpreter) -> list[Value]:
    return list(items)


@operator("SequenceAt")
def at(items: list[Value], position: int, *, interp: Interpreter) -> Value:
    return items[position]


@operator("SequenceInsert")
def insert(items: list[Value], item: Value, position: int | None = None, *, interp: Interpreter) -> list[Value]:
    return [*items, item] if position is None else [*items[:position], item, *items[position:]]


@operator("SequenceErase")
def erase(items: list[Value], position: int | None = None, *, interp: Interpreter) -> list[Value]:
    items = list(items)
    del items[-1 if position is None else position]
    return items


@operator("SequenceLength", differentiable=False)
def length(items: list[Value], *, interp: Interpreter) -> Static:
    return Static.of(len(items), torch.int64)


@operator("SequenceMap")
def map_over(items: list[Value], *others: Value, body: Graph, interp: Interpreter) -> tuple[list[Value], ...]:
    columns = [other if isinstance(other, list) else [other] * len(items) for other in others]
    rows = [interp.call(body, row) for row in zip(items, *columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(body.outputs)))


@operator("SplitToSequence")
def split(x: Value, sizes: Value = None, *, axis: int, keepdims: int, interp: Interpreter) -> list[Value]:
    if sizes is None:
        return interp.apply(lambda tensor: list(tensor.split(1, axis) if keepdims else tensor.unbind(axis)), x)
    each = numbers_of(sizes) if shape_and_dtype(sizes)[0] else numbers_of(sizes)[0]
    return interp.apply(lambda tensor: list(tensor.split(each, axis)), x)


@operator("ConcatFromSequence")
def concat(items: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)


@operator("Optional", "OptionalGetElement")
def optional(x: Value = None, *, type: Any = None, interp: Interpreter) -> Value:
    return x


@operator("OptionalHasElement", differentiable=False)
def has_element(x: Value = None, *, interp: Interpreter) -> Static:
    return Static.of(x is not None, torch.bool)
