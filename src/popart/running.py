"""Runs of a graph by PopART's rules, on data and on stand-ins for it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.onnx.graph import Node
from treadle.onnx.run import Run
from treadle.onnx.values import Known, Value, form_of, is_known


@dataclass
class PopartRun(Run):
    def mode(self, node: Node) -> bool | None:
        """A batch norm trains if it has the outputs for that, in either kind of session."""
        return len(node.outputs) > 1 if node.op_type == "BatchNormalization" else self.training

    def evaluate(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        results = self.results(node, inputs)
        if node.op_type != "Loop" or not isinstance(trips := inputs[0], Known):
            return results

        # Shapes are static, so a loop that ends early leaves zeros in the rest of its scanned outputs.
        def filled(steps: Tensor) -> Tensor:
            return torch.cat([steps, steps.new_zeros(trips.numbers[0] - len(steps), *steps.shape[1:])])

        carried = len(inputs) - 2
        return (*results[:carried], *(self.apply(filled, steps) for steps in results[carried:]))

    def results(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        return super().evaluate(node, inputs)


@dataclass
class Rehearsal(PopartRun):
    """Finds the tensors' shapes and types by running on zeros.

    That is exact where ONNX's inference loses track, and torch's meta tensors take a second to load.
    """

    def results(self, node: Node, inputs: list[Value]) -> tuple[Any, ...]:
        if node.op_type == "PrintTensor":
            return tuple(inputs)
        if node.op_type in ("Div", "Mod", "Fmod", "Remainder") and isinstance(inputs[1], Tensor):
            inputs = [inputs[0], torch.ones_like(inputs[1])]
        if node.op_type == "Loop" and len(node.outputs) > len(inputs) - 2 and not isinstance(inputs[0], Known):
            raise ValueError("it has scanned outputs, whose shapes need a constant trip count")
        if node.op_type == "Loop" and not all(map(is_known, inputs)):
            inputs = [Known.of(1, torch.int64), None, *inputs[2:]]
        return super().results(node, inputs)


def stand_in(shape: Any, dtype: torch.dtype) -> Tensor:
    """Return zeros that take no memory."""
    return torch.zeros((), dtype=dtype).expand(tuple(shape))


def lightened(value: Value) -> Value:
    return stand_in(*form_of(value)) if isinstance(value, Tensor) else value
