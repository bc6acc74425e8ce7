"""A loaded model as the engine's program, in which stages start at nodes and any tensor can be fed out."""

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
from treadle.onnx.module import Module
from treadle.onnx.run import Run
from treadle.onnx.torch_internals import forward_pre_hooks, has_forward_or_kwargs_hooks
from treadle.onnx.values import Known, Stacked, Value


@program_for.register(Module)
class GraphProgram(ModuleProgram):
    def __init__(self, model: Module, loss_fn: object) -> None:
        super().__init__(model, loss_fn)
        self._model = model
        self._passes = model._passes
        self.names = model.tensor_names

    def make_stages(self, splits: Sequence[str]) -> list[Stage]:
        """A split names a node, or a tensor that the node computes."""
        if not splits:
            return super().make_stages(splits)
        if has_forward_or_kwargs_hooks(self._model):
            raise InputError("an ONNX model with a forward hook, or a pre-hook that takes kwargs, cannot be split")
        nodes = self._passes.graph.nodes
        places = {name: place for place, node in enumerate(nodes) for name in (*node.outputs, node.name) if name}
        starts = stage_starts(splits, places, "a node or tensor")
        return [partial(self._stage, start, end) for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True)]

    def layer_names(self, inputs: Any) -> list[str]:
        names = (node.name or next(filter(None, node.outputs)) for node in self._passes.graph.nodes)
        return list(dict.fromkeys(names))

    def _stage(self, start: int, end: int, carried: Any, frame: Frame) -> Any:
        """Stages hand on a `Run` that holds the inputs and the live values only."""
        passes, setting = self._passes, self._model._setting()
        stored = passes.begin(setting).values
        if start:
            run = replace(carried, values=stored | carried.values)
        else:
            run = call(lambda *inputs, **named: passes.start(setting, self._hooked(inputs), named), carried)
        run.observe = None if frame.recomputing else passes.observer
        run.advance(passes.graph, passes.graph.nodes[start:end])
        if not frame.recomputing:
            copy_into(setting.tensors, passes.moved(run, setting))
        if end == len(passes.graph.nodes):
            return passes.outputs(run)
        return replace(run, values={name: value for name, value in run.values.items() if name not in stored})

    def _hooked(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Stages do not call the module, which is what runs its pre-hooks."""
        for hook in forward_pre_hooks(self._model):
            if (changed := hook(self._model, inputs)) is not None:
                inputs = changed if isinstance(changed, tuple) else (changed,)
        return inputs

    def _observe(self, frame: Frame, stack: ExitStack) -> None:
        if frame.requested or frame.checks:
            self._passes.observer = partial(self._after, frame)
            stack.callback(setattr, self._passes, "observer", None)

    def _after(self, frame: Frame, node: Node, run: Run) -> None:
        for name in node.outputs:
            if name in frame.requested:
                frame.named[name] = self._passes.interface.take(run, name)
        if frame.checks:
            check_node(frame.checks, node, run)


def check_node(checks: NumericsChecks, node: Node, run: Run) -> None:
    inputs, outputs = (_tensors([run.values[name] for name in side if name]) for side in (node.inputs, node.outputs))
    # An infinity that a node is handed comes from a mask, since any other was caught where it began.
    if not any(x.detach().isinf().any() for x in inputs) or any(y.detach().isnan().any() for y in outputs):
        checks.after(str(node), outputs)


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    unwrapped = (value.tensor if isinstance(value, (Known, Stacked)) else value for value in values)
    return [value for value in unwrapped if isinstance(value, Tensor)]
