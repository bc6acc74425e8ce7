"""The engine's `Program` for a loaded model. A pipeline stage can start at any node; an outfeed can read any tensor."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from treadle.engine.core import Frame, NumericsChecks, Stage, copy_into, stage_starts
from treadle.engine.nn import ModuleProgram, call, program_for
from treadle.errors import InputError
from treadle.onnx.graph import Node
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.module import Module
from treadle.onnx.torch_internals import forward_pre_hooks, has_forward_or_kwargs_hooks
from treadle.onnx.values import Stacked, Static, Value


@program_for.register(Module)
class GraphProgram(ModuleProgram):
    def __init__(self, model: Module, loss_fn: object) -> None:
        super().__init__(model, loss_fn)
        self._model = model
        self._forward = model._forward
        self.names = model.tensor_names

    def make_stages(self, splits: Sequence[str]) -> list[Stage]:
        """Split the graph into stages. Each of `splits` names a stage's first node, or one of that node's outputs."""
        if not splits:
            return super().make_stages(splits)
        if has_forward_or_kwargs_hooks(self._model):
            raise InputError("an ONNX model with a forward hook, or a pre-hook that takes kwargs, cannot be split")
        nodes = self._forward.graph.nodes
        positions = {name: index for index, node in enumerate(nodes) for name in (*node.outputs, node.name) if name}
        starts = stage_starts(splits, positions, "a node or tensor")
        return [partial(self._stage, start, end) for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True)]

    def layer_names(self, inputs: Any) -> list[str]:
        names = (node.name or next(filter(None, node.outputs)) for node in self._forward.graph.nodes)
        return list(dict.fromkeys(names))

    def _stage(self, start: int, end: int, carried: Any, frame: Frame) -> Any:
        """Run nodes `start:end`. The next stage gets an `Interpreter` with only the inputs and the live values."""
        forward, state = self._forward, self._model._state()
        stored = forward.new_interpreter(state).values
        if start:
            interp = replace(carried, values=stored | carried.values)
        else:
            interp = call(lambda *inputs, **named: forward.start(state, self._run_pre_hooks(inputs), named), carried)
        interp.node_hook = forward.node_hook
        interp.run_nodes(forward.graph, forward.graph.nodes[start:end])
        copy_into(state.tensors, forward.new_statistics(interp, state))
        if end == len(forward.graph.nodes):
            return forward.outputs(interp)
        return replace(interp, values={name: value for name, value in interp.values.items() if name not in stored})

    def _run_pre_hooks(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Run the module's forward pre-hooks, because pipeline stages bypass `Module.__call__`."""
        for hook in forward_pre_hooks(self._model):
            if (changed := hook(self._model, inputs)) is not None:
                inputs = changed if isinstance(changed, tuple) else (changed,)
        return inputs

    def _add_hooks(self, frame: Frame, stack: ExitStack) -> None:
        if frame.requested or frame.checks:
            self._forward.node_hook = partial(self._after_node, frame)
            stack.callback(setattr, self._forward, "node_hook", None)

    def _after_node(self, frame: Frame, node: Node, interp: Interpreter) -> None:
        for name in node.outputs:
            if name in frame.requested:
                frame.named[name] = self._forward.io.output(interp, name)
        if frame.checks:
            check_node(frame.checks, node, interp)


def check_node(checks: NumericsChecks, node: Node, interp: Interpreter) -> None:
    inputs, outputs = (_tensors([interp.values[name] for name in side if name]) for side in (node.inputs, node.outputs))
    # If an input is infinite, report only NaN: the input is a mask, because an overflow would have been caught earlier.
    if not any(x.detach().isinf().any() for x in inputs) or any(y.detach().isnan().any() for y in outputs):
        checks.after(str(node), outputs)


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    unwrapped = (value.tensor if isinstance(value, (Static, Stacked)) else value for value in values)
    return [value for value in unwrapped if isinstance(value, Tensor)]
