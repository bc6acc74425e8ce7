"""A pass through the consecutive stages that one process has, in a forward and a backward half."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from treadle.engine.core import MicroBatch, Tensors
from treadle.engine.pipelining.boundary import Boundary
from treadle.engine.step import Held, Pass, Request, Step


class Backward(NamedTuple):
    gradients: Tensors
    returned: list[Tensor | None]
    """The gradients of what the segment received."""
    named: dict[str, list[Tensor]]


Finish = Callable[[Sequence[Tensor]], Backward]
"""Takes the gradients of what was sent."""


@dataclass(frozen=True, eq=False)
class Segment:
    """The first has no `entry`, and the last no `exit`."""

    step: Step
    stages: range
    entry: Boundary | None
    exit: Boundary | None
    foreign: frozenset[str]
    """The state that is other segments' to move."""

    def train(
        self,
        held: Held,
        group: Sequence[MicroBatch],
        received: list[Tensor],
        key: Tensor,
        scale: Tensor,
        request: Request,
        idle: tuple[int, ...],
    ) -> tuple[tuple[list[Tensor], Pass], Finish]:
        """Return what to send and what the forward half has given, and the backward half.

        That leaves out the sent tensors at the places `idle`.
        """
        step, frame = self.step, self.step.frame(held, key, request)
        with step.passing(frame), step.drawing(frame):
            sources, values = self._enter(group, received, frame)
            values = step.forward(values, frame, self.stages)
            if self.exit is None:
                loss, named = step.score(group, values, frame, request)
                sent, ends = [], [loss * scale]
            else:
                named, sent = {}, self.exit.leave(values, frame)
                ends = [tensor.detach() if place in idle else tensor for place, tensor in enumerate(sent)]
        frame.new_state = {name: value for name, value in frame.new_state.items() if name not in self.foreign}

        def finish(incoming: Sequence[Tensor]) -> Backward:
            # A stage that is recomputed needs the frame's weights in place again.
            with step.passing(frame.for_replay()):
                gradients, returned = step.differentiate(ends, incoming if sent else None, frame, request, sources)
            return Backward(gradients, returned, step.named(frame, group, frame.probes))

        return ([tensor.detach() for tensor in sent], step.result(frame, group, named, {})), finish

    def infer(
        self, held: Held, batch: MicroBatch, received: list[Tensor], key: Tensor, scored: bool
    ) -> tuple[list[Tensor], Pass]:
        step, frame = self.step, self.step.frame(held, key, None)
        with step.passing(frame), step.drawing(frame):
            values = step.forward(self._enter([batch], received, frame)[1], frame, self.stages)
            if self.exit is None:
                return [], step.inferred(batch, values, frame, scored=scored)
            return self.exit.leave(values, frame), Pass({}, {}, frame.new_tallies, {}, {}, frame.messages)

    def _enter(self, group: Sequence[MicroBatch], received: list[Tensor], frame: Any) -> tuple[list[Tensor], Any]:
        if self.entry is None:
            return [], self.step.own_inputs(group)
        sources = self.entry.as_sources(received)
        return sources, self.entry.enter(sources, frame)
