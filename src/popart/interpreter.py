"""The ONNX interpreter with PopART's semantics, and a variant that infers shapes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.onnx.graph import Node
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.values import Static, Value, is_static, shape_and_dtype

_SCALING = {"Clip", "Div", "Mul"}
_ELEMENTWISE = _SCALING | {"Add", "Atan2", "Fmod", "Max", "Mean", "Min", "Mod", "Remainder", "Sub", "Sum", "Where"}


@dataclass
class PopartInterpreter(Interpreter):
    def is_training(self, node: Node) -> bool | None:
        """A batch norm is in training mode if it has more than one output, even in an inference session."""
        return len(node.outputs) > 1 if node.op_type == "BatchNormalization" else self.training

    def evaluate(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        if node.op_type in _ELEMENTWISE and _stays_float16(node, inputs):
            # Compute in float32, because the scalar may be out of float16's range where the result is not.
            upcast = [self.apply(Tensor.float, x) if _dtype(x) == torch.float16 else x for x in inputs]
            return tuple(self.apply(Tensor.half, result) for result in self.results(node, upcast))
        results = self.results(node, inputs)
        if node.op_type != "Loop" or not isinstance(trips := inputs[0], Static):
            return results

        # PopART's shapes are static, so if a loop ends early, pad its scan outputs with zeros to the trip count.
        def zero_padded(steps: Tensor) -> Tensor:
            return torch.cat([steps, steps.new_zeros(trips.numbers[0] - len(steps), *steps.shape[1:])])

        carried = len(inputs) - 2
        return (*results[:carried], *(self.apply(zero_padded, steps) for steps in results[carried:]))

    def results(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        return super().evaluate(node, inputs)


@dataclass
class ShapeInference(PopartInterpreter):
    """Infers shapes and types by running the graph on zeros.

    This is exact even where ONNX's shape inference gives up. Meta tensors are avoided: they take a second to load.
    """

    def results(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        if node.op_type == "PrintTensor":
            return tuple(inputs)
        if node.op_type in ("Div", "Mod", "Fmod", "Remainder") and isinstance(inputs[1], Tensor):
            inputs = [inputs[0], torch.ones_like(inputs[1])]
        if node.op_type == "Loop" and len(node.outputs) > len(inputs) - 2 and not isinstance(inputs[0], Static):
            raise ValueError("it has scanned outputs, whose shapes need a constant trip count")
        if node.op_type == "Loop" and not all(map(is_static, inputs)):
            inputs = [Static.of(1, torch.int64), None, *inputs[2:]]
        return super().results(node, inputs)


def _dtype(value: Value) -> torch.dtype | None:
    return value.dtype if isinstance(value, Tensor) else value.tensor.dtype if isinstance(value, Static) else None


def _stays_float16(node: Node, inputs: list[Value]) -> bool:
    """Whether the node mixes FLOAT16 with FLOAT tensors of one element. torch promotes unless those have no axes."""
    types = list(map(_dtype, inputs))
    if torch.float16 not in types or torch.float32 not in types:
        return False
    if node.op_type == "Clip":
        return types[0] == torch.float16
    larger = {dtype for x, dtype in zip(inputs, types, strict=True) if math.prod(shape_and_dtype(x)[0]) != 1}
    # A sum of two scalars, such as two losses, keeps the wider type.
    return torch.float32 not in larger and (node.op_type in _SCALING or torch.float16 in larger)


def placeholder(shape: Any, dtype: torch.dtype) -> Tensor:
    """Return zeros that take no memory."""
    return torch.zeros((), dtype=dtype).expand(tuple(shape))


def as_placeholder(value: Value) -> Value:
    return placeholder(*shape_and_dtype(value)) if isinstance(value, Tensor) else value
