"""Runs consecutive stages that are on one process, with the backward pass deferred until its gradients arrive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from treadle.engine.core import MicroBatch, Tensors
from treadle.engine.pipelining.boundary import Boundary
from treadle.engine.step import ForwardBackward, ModelTensors, PassResult, PassSpec

Gradients = tuple[Tensors, list[Tensor | None], dict[str, list[Tensor]]]
"""Gradients of the weights, of the received tensors, and of the named tensors that the outfeed asks for."""


@dataclass(frozen=True, eq=False)
class StageGroup:
    """Consecutive stages on one process. `entry` is None in the pipeline's first group, and `exit` in its last."""

    step: ForwardBackward
    stages: range
    entry: Boundary | None
    exit: Boundary | None
    foreign_state: frozenset[str]
    """The names of tensors that only other stage groups use. This group's changes to them are dropped."""

    def train(
        self,
        model: ModelTensors,
        batches: Sequence[MicroBatch],
        received: list[Tensor],
        key: Tensor,
        scale: Tensor,
        pass_spec: PassSpec,
        unused: tuple[int, ...],
    ) -> tuple[tuple[list[Tensor], PassResult], Callable[[Sequence[Tensor]], Gradients]]:
        """Run forward, and return ((tensors to send, result), backward).

        `backward` takes a gradient for each sent tensor, and ignores those at the indices `unused`.
        """
        step, frame = self.step, self.step.frame(model, key, pass_spec)
        with step.pass_context(frame), step.rng_context(frame):
            leaves, values = self._forward(batches, received, frame)
            if self.exit is None:
                loss, named = step.score(batches, values, frame, pass_spec)
                sent, roots = [], [loss * scale]
            else:
                named, sent = {}, self.exit.flatten(values, frame)
                roots = [tensor.detach() if index in unused else tensor for index, tensor in enumerate(sent)]
        frame.new_state = {name: value for name, value in frame.new_state.items() if name not in self.foreign_state}

        def backward(grad_outputs: Sequence[Tensor]) -> Gradients:
            # Recomputing a stage needs the frame's weights bound to the model again.
            with step.pass_context(frame.for_recompute()):
                gradients, grad_inputs = step.backward(roots, grad_outputs if sent else None, frame, pass_spec, leaves)
            return gradients, grad_inputs, step.named(frame, batches, frame.retained)

        return ([tensor.detach() for tensor in sent], step.result(frame, batches, named, {})), backward

    def infer(
        self, model: ModelTensors, batch: MicroBatch, received: list[Tensor], key: Tensor, scored: bool
    ) -> tuple[list[Tensor], PassResult]:
        step, frame = self.step, self.step.frame(model, key, None)
        with step.pass_context(frame), step.rng_context(frame):
            _, values = self._forward([batch], received, frame)
            if self.exit is None:
                return [], step.inferred(batch, values, frame, scored=scored)
            return self.exit.flatten(values, frame), PassResult({}, {}, frame.new_metric_state, {}, {}, frame.messages)

    def _forward(self, batches: Sequence[MicroBatch], received: list[Tensor], frame: Any) -> tuple[list[Tensor], Any]:
        leaves = self.entry.as_autograd_leaves(received) if self.entry else []
        inputs = self.entry.unflatten(leaves, frame) if self.entry else self.step.cloned_inputs(batches)
        return leaves, self.step.forward(inputs, frame, self.stages)
