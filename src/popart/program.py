"""A session's graph as the engine's program."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from popart.attributes import IPU, STAGE
from popart.model import Model
from popart.names import GRADIENT
from popart.running import PopartRun
from popart.sources import Subject
from treadle.engine.core import Frame, Guarded, Program, Stage, Tensors
from treadle.onnx.graph import Node
from treadle.onnx.program import check_node
from treadle.onnx.run import Run
from treadle.onnx.values import Known, Value


def output_name(subject: Subject) -> str:
    """Sets a graph's tensors apart from the engine's own "loss" and "output"."""
    return f"anchor {subject.prefix}{subject.name}"


class SessionProgram(Program):
    """Takes the inputs as a list. It returns the loss in training, and the anchors by name in inference.

    `tensors` is the device's copy of the initializers.
    """

    def __init__(self, model: Model, subjects: Collection[Subject], *, pipelined: bool) -> None:
        self._model, self._pipelined = model, pipelined
        self._anchors = {each.name: output_name(each) for each in subjects if each.prefix != GRADIENT}
        self._gradients = {each.name: output_name(each) for each in subjects if each.prefix == GRADIENT}
        self._device = torch.device("cpu")
        self._known = model.constants.copy()
        self._uploads = {"of new constants": 0}
        self.tensors: Tensors = {}
        self.names = [*self._anchors.values(), *self._gradients.values()]
        self.uses_rng = any(node.operator is None or node.operator.random for node in model.graph.walk())

    def make_stages(self, splits: Sequence[str]) -> list[Stage]:
        bounds = [0, *self._first_nodes()[1:], len(self._model.graph.nodes)]
        return [partial(self._stage, start, end) for start, end in pairwise(bounds)]

    def device_mapping(self) -> list[int]:
        """Return the IPU of each stage, numbered from 0 with no gap, or nothing if some stage names none."""
        ipus = [self._model.graph.nodes[place].notes.get(IPU, -1) for place in self._first_nodes()]
        return [] if -1 in ipus else [sorted(set(ipus)).index(ipu) for ipu in ipus]

    def _first_nodes(self) -> list[int]:
        """A stage starts where the nodes reach a higher pipeline stage or, if they have none, a higher IPU."""
        nodes = self._model.graph.nodes
        key = STAGE if any(STAGE in node.notes for node in nodes) else IPU
        firsts: dict[int, int] = {}
        for place, node in enumerate(nodes if self._pipelined else ()):
            if key in node.notes and all(node.notes[key] > stage for stage in firsts):
                firsts[node.notes[key]] = place
        return list(firsts.values())

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Each tensor keeps the type that the graph gives it."""
        self._device, model = device, self._model
        for name in (*model.weights, *model.statistics):
            self.tensors[name] = model.initial[name].to(device, copy=True).requires_grad_(name in model.weights)
        self._variables = set(self.tensors)
        self.upload(model.initial)

    def upload(self, tensors: Tensors) -> None:
        """The initializers that training leaves alone are constants, which a compiled step has built in."""
        for name, tensor in tensors.items():
            if name in self._variables:
                self.tensors[name].detach().copy_(tensor)
            elif name not in self.tensors or not torch.equal(self.tensors[name], tensor):
                self.tensors[name] = tensor.clone()
                self._known[name] = Known(self.tensors[name])
                self._uploads["of new constants"] += 1

    def weights(self) -> Tensors:
        return {name: self.tensors[name] for name in self._model.weights}

    def state(self) -> Tensors:
        return {name: self.tensors[name] for name in self._model.statistics}

    def guarded(self) -> list[Guarded]:
        return [Guarded("uploads", self._uploads)]

    def _stage(self, start: int, end: int, carried: Any, frame: Frame) -> Any:
        model, graph = self._model, self._model.graph
        stored: dict[str, Value] = {**self._known, **frame.weights, **frame.state, **frame.new_state}
        if start:
            run = replace(carried, values=stored | carried.values)
        else:
            run = PopartRun(
                stored | dict(zip(model.streams, carried, strict=True)), self._device, training=frame.training
            )
            self._probe([name for name in self._gradients if name in run.values], run, frame)
        run.observe = partial(self._after, frame) if self._gradients or frame.checks else None
        run.advance(graph, graph.nodes[start:end])
        moved = {name: run.values[name] for name in frame.state if run.values[name] is not stored[name]}
        frame.new_state |= {name: run.operand(value) for name, value in moved.items()}
        if end < len(graph.nodes):
            stored |= moved
            return replace(run, values={name: x for name, x in run.values.items() if x is not stored.get(name, run)})
        anchors = {output: run.operand(run.values[name]) for name, output in self._anchors.items()}
        if model.loss is None:
            return anchors
        frame.named |= anchors
        loss = run.operand(run.values[model.loss])
        # A branch may have gone round every weight.
        return loss if loss.requires_grad else loss.detach().requires_grad_()

    def _after(self, frame: Frame, node: Node, run: Run) -> None:
        self._probe([name for name in node.outputs if name in self._gradients], run, frame)
        if frame.checks:
            check_node(frame.checks, node, run)

    def _probe(self, names: list[str], run: Run, frame: Frame) -> None:
        """Give each tensor a place of its own in autograd's graph, even if it is another's alias or a constant."""
        for name in names:
            tensor: Tensor = run.operand(run.values[name])
            own = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            run.values[name] = frame.retained[self._gradients[name]] = own
