"""Adapts a session's graph to the engine's `Program` interface."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from popart.attributes import IPU, STAGE
from popart.interpreter import PopartInterpreter
from popart.model import Model
from popart.prefixes import GRADIENT
from popart.tensor_ids import ParsedId
from treadle.engine.core import Frame, Guarded, Program, Stage, Tensors
from treadle.onnx.graph import Node
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.program import check_node
from treadle.onnx.values import Static, Value


def output_name(parsed: ParsedId) -> str:
    """Prefix an anchor's id, so that it cannot collide with the engine's outputs "loss" and "output"."""
    return f"anchor {parsed.prefix}{parsed.name}"


class SessionProgram(Program):
    """Runs the graph on a list of inputs. Returns the loss in training, and the anchors by name in inference.

    `tensors` is the device's copy of the initializers.
    """

    def __init__(self, model: Model, ids: Collection[ParsedId], *, pipelined: bool) -> None:
        self._model, self._pipelined = model, pipelined
        self._anchors = {each.name: output_name(each) for each in ids if each.prefix != GRADIENT}
        self._gradients = {each.name: output_name(each) for each in ids if each.prefix == GRADIENT}
        self._device = torch.device("cpu")
        self._constants = model.constants.copy()
        self._uploads = {"constants": 0}
        self.tensors: Tensors = {}
        self.names = [*self._anchors.values(), *self._gradients.values()]
        self.uses_rng = any(node.operator is None or node.operator.random for node in model.graph.walk())

    def make_stages(self, splits: Sequence[str]) -> list[Stage]:
        bounds = [0, *self._stage_starts()[1:], len(self._model.graph.nodes)]
        return [partial(self._stage, start, end) for start, end in pairwise(bounds)]

    def device_mapping(self) -> list[int]:
        """Return each stage's IPU, renumbered from 0 without gaps, or [] if some stage has no IPU set."""
        ipus = [self._model.graph.nodes[index].annotations.get(IPU, -1) for index in self._stage_starts()]
        return [] if -1 in ipus else [sorted(set(ipus)).index(ipu) for ipu in ipus]

    def _stage_starts(self) -> list[int]:
        """Return each stage's first node: where the `pipelineStage`, or if none is set the IPU, reaches a new high."""
        nodes = self._model.graph.nodes
        key = STAGE if any(STAGE in node.annotations for node in nodes) else IPU
        starts: dict[int, int] = {}
        for index, node in enumerate(nodes if self._pipelined else ()):
            if key in node.annotations and all(node.annotations[key] > stage for stage in starts):
                starts[node.annotations[key]] = index
        return list(starts.values())

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Copy the initializers to `device`. `dtype` is ignored, because the graph sets each tensor's type."""
        self._device, model = device, self._model
        for name in (*model.weights, *model.statistics):
            self.tensors[name] = model.initializers[name].to(device, copy=True).requires_grad_(name in model.weights)
        self._variables = set(self.tensors)
        self.upload(model.initializers)

    def upload(self, tensors: Tensors) -> None:
        """Copy in new values. Compiled steps bake in the constants, so a change bumps `_uploads` to invalidate them."""
        for name, tensor in tensors.items():
            if name in self._variables:
                self.tensors[name].detach().copy_(tensor)
            elif name not in self.tensors or not torch.equal(self.tensors[name], tensor):
                self.tensors[name] = tensor.clone()
                self._constants[name] = Static(self.tensors[name])
                self._uploads["constants"] += 1

    def weights(self) -> Tensors:
        return {name: self.tensors[name] for name in self._model.weights if name in self.tensors}

    def state(self) -> Tensors:
        return {name: self.tensors[name] for name in self._model.statistics}

    def guarded(self) -> list[Guarded]:
        return [Guarded("uploads", self._uploads)]

    def _stage(self, start: int, end: int, carried: Any, frame: Frame) -> Any:
        model, graph = self._model, self._model.graph
        stored: dict[str, Value] = {**self._constants, **frame.weights, **frame.state, **frame.new_state}
        if start:
            interp = replace(carried, values=stored | carried.values)
        else:
            values = stored | dict(zip(model.streams, carried, strict=True))
            interp = PopartInterpreter(values, self._device, training=frame.training)
            self._retain_gradients([name for name in self._gradients if name in interp.values], interp, frame)
        interp.node_hook = partial(self._after_node, frame) if self._gradients or frame.checks else None
        interp.run_nodes(graph, graph.nodes[start:end])
        updated = {name: interp.values[name] for name in frame.state if interp.values[name] is not stored[name]}
        frame.new_state |= {name: interp.materialize(value) for name, value in updated.items()}
        if end < len(graph.nodes):
            stored |= updated
            live = {name: x for name, x in interp.values.items() if name not in stored or x is not stored[name]}
            return replace(interp, values=live)
        anchors = {output: interp.materialize(interp.values[name]) for name, output in self._anchors.items()}
        if model.loss is None:
            return anchors
        frame.named |= anchors
        loss = interp.materialize(interp.values[model.loss])
        # The engine always calls backward, so the loss must require grad even if the If branches taken used no weight.
        return loss if loss.requires_grad else loss.detach().requires_grad_()

    def _after_node(self, frame: Frame, node: Node, interp: Interpreter) -> None:
        self._retain_gradients([name for name in node.outputs if name in self._gradients], interp, frame)
        if frame.checks:
            check_node(frame.checks, node, interp)

    def _retain_gradients(self, names: list[str], interp: Interpreter, frame: Frame) -> None:
        """Give each tensor its own autograd node to read the gradient from, even if it is an alias or a constant."""
        for name in names:
            tensor: Tensor = interp.materialize(interp.values[name])
            probe = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            interp.values[name] = frame.retained[self._gradients[name]] = probe
