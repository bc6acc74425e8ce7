"""Runs a copy's segments in the order of a schedule, through `torch.distributed.pipelining`.

To torch, each segment is a stage that takes one tensor and returns one: a packed message. So it needs to know
nothing about the model, and never makes a pass of its own to find shapes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, schedules

from treadle.engine.distributed import Group, detect_lost_worker
from treadle.engine.pipelining import torch_internals

Backward = Callable[[Tensor], Tensor | None]
"""Takes the message that comes back, and returns the one to send back."""
Forward = Callable[[Tensor], tuple[Tensor | None, Backward | None]]
"""Takes the message that comes in, and returns the one to send on. The ends of the pipeline ignore theirs."""


class Schedule:
    """For `count` micro-batches, and messages of `sizes` bytes between the segments on these `devices`."""

    def __init__(
        self,
        kind: str,
        count: int,
        sizes: Sequence[int],
        devices: Sequence[int],
        pipeline_group: Group,
        device: torch.device,
    ) -> None:
        """`kind` is "grouped", "interleaved", or "forward" for no backward pass."""
        training = kind != "forward"
        self._given = torch.zeros(count, 1, device=device)
        self._relays = {index: _Relay() for index, rank in enumerate(devices) if rank == pipeline_group.rank}
        self._ends = devices[0] == pipeline_group.rank, devices[-1] == pipeline_group.rank and training
        shapes = [(1, 1), *((size // 4,) for size in sizes), (1, 1)]
        examples = [
            torch.empty(shape, device=device, requires_grad=training and n > 0) for n, shape in enumerate(shapes)
        ]
        stages: list[Any] = [
            PipelineStage(
                relay, n, len(devices), device, (examples[n],), (examples[n + 1],), group=pipeline_group.handle
            )
            for n, relay in self._relays.items()
        ]
        options: dict[str, Any] = {"loss_fn": (lambda out, _: out.sum()) if training else None, "scale_grads": False}
        self._schedule: Any
        if list(devices) != list(range(pipeline_group.size)):
            self._schedule = schedules._PipelineScheduleRuntime(stages, count, **options)
            self._schedule._prepare_schedule_with_comms(_grouped(count, devices))
        elif kind == "interleaved" and count >= len(devices):
            self._schedule = Schedule1F1B(stages[0], count, **options)
        else:
            self._schedule = ScheduleGPipe(stages[0], count, **options)
        self._training = training

    def run(self, passes: Mapping[int, Iterator[Forward]]) -> None:
        """`passes` has, for each segment of this process, what to do for each micro-batch in turn."""
        for index, relay in self._relays.items():
            relay.passes, relay.error = passes[index], None
        first, last = self._ends
        step = self._schedule.step if self._training else self._schedule.eval
        try:
            with torch.set_grad_enabled(self._training):
                step(*[self._given] * first, target=self._given if last else None, return_outputs=False)
        except RuntimeError as failure:
            # torch wraps what a stage raises.
            if error := next((relay.error for relay in self._relays.values() if relay.error), None):
                raise error from error.__cause__
            if torch_internals.raised_by_send_or_recv(failure):
                with detect_lost_worker(self._given.device.type):
                    raise
            raise


def _grouped(count: int, devices: Sequence[int]) -> dict[int, list[Any]]:
    """Return GPipe's order for any placement. A process with several segments takes them breadth first."""
    kinds, order = schedules._ComputationType, dict[int, list[Any]]()
    stage_groups = list(enumerate(devices))
    for kind, some in ((kinds.FORWARD, stage_groups), (kinds.FULL_BACKWARD, stage_groups[::-1])):
        for index, rank in some:
            order.setdefault(rank, []).extend(schedules._Action(index, kind, number) for number in range(count))
    return dict(sorted(order.items()))


class _Relay(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.passes: Iterator[Forward] = iter(())
        self.error: Exception | None = None

    def forward(self, message: Tensor) -> Tensor:
        # The first segment's message needs no gradient, and autograd must still call on it.
        return _Relayed.apply(message, torch.empty(0, requires_grad=True), self)

    def attempt(self, function: Callable[[Tensor], Any], message: Tensor) -> Any:
        try:
            return function(message.detach().as_strided([message.numel()], [1]).view(torch.uint8))
        except Exception as error:
            self.error = error
            raise


class _Relayed(torch.autograd.Function):
    """Messages travel as float32, because only then does one come back. No arithmetic is done on them."""

    @staticmethod
    def forward(context: Any, message: Tensor, anchor: Tensor, relay: _Relay) -> Tensor:
        context.relay = relay
        sent, context.finish = relay.attempt(next(relay.passes), message)
        return message.new_zeros(1, 1) if sent is None else sent.view(torch.float32)

    @staticmethod
    def backward(context: Any, message: Tensor) -> tuple[Tensor | None, None, None]:
        finish, context.finish = context.finish, None
        returned = context.relay.attempt(finish, message)
        return None if returned is None else returned.view(torch.float32), None, None
