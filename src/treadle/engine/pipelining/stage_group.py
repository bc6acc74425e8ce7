"""A pass through the consecutive stages that one process has, in a forward and a backward half."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from treadle.engine.core import MicroBatch, Tensors
from treadle.engine.pipelining.boundary import Boundary
from treadle.engine.step import ForwardBackward, ModelTensors, PassResult, PassSpec


class Backward(NamedTuple):
    gradients: Tensors
    returned: list[Tensor | None]
    """The gradients of what the segment received."""
    named: dict[str, list[Tensor]]


Finish = Callable[[Sequence[Tensor]], Backward]
"""Takes the gradients of what was sent."""


@dataclass(frozen=True, eq=False)
class StageGroup:
    """The first has no `entry`, and the last no `exit`."""

    step: ForwardBackward
    stages: range
    entry: Boundary | None
    exit: Boundary | None
    foreign: frozenset[str]
    """The state that is other segments' to move."""

    def train(
        self,
        model: ModelTensors,
        group: Sequence[MicroBatch],
        received: list[Tensor],
        key: Tensor,
        scale: Tensor,
        pass_spec: PassSpec,
        idle: tuple[int, ...],
    ) -> tuple[tuple[list[Tensor], PassResult], Finish]:
        """Return what to send and what the forward half has given, and the backward half.

        That leaves out the sent tensors at the places `idle`.
        """
        step, frame = self.step, self.step.frame(model, key, pass_spec)
        with step.pass_context(frame), step.rng_context(frame):
            sources, values = self._enter(group, received, frame)
            values = step.forward(values, frame, self.stages)
            if self.exit is None:
                loss, named = step.score(group, values, frame, pass_spec)
                sent, ends = [], [loss * scale]
            else:
                named, sent = {}, self.exit.leave(values, frame)
                ends = [tensor.detach() if place in idle else tensor for place, tensor in enumerate(sent)]
        frame.new_state = {name: value for name, value in frame.new_state.items() if name not in self.foreign}

        def finish(incoming: Sequence[Tensor]) -> Backward:
            # A stage that is recomputed needs the frame's weights in place again.
            with step.pass_context(frame.for_recompute()):
                gradients, returned = step.backward(ends, incoming if sent else None, frame, pass_spec, sources)
            return Backward(gradients, returned, step.named(frame, group, frame.retained))

        return ([tensor.detach() for tensor in sent], step.result(frame, group, named, {})), finish

    def infer(
        self, model: ModelTensors, batch: MicroBatch, received: list[Tensor], key: Tensor, scored: bool
    ) -> tuple[list[Tensor], PassResult]:
        step, frame = self.step, self.step.frame(model, key, None)
        with step.pass_context(frame), step.rng_context(frame):
            values = step.forward(self._enter([batch], received, frame)[1], frame, self.stages)
            if self.exit is None:
                return [], step.inferred(batch, values, frame, scored=scored)
            return self.exit.leave(values, frame), PassResult({}, {}, frame.new_metric_state, {}, {}, frame.messages)

    def _enter(self, group: Sequence[MicroBatch], received: list[Tensor], frame: Any) -> tuple[list[Tensor], Any]:
        if self.entry is None:
            return [], self.step.own_inputs(group)
        sources = self.entry.as_sources(received)
        return sources, self.entry.enter(sources, frame)
