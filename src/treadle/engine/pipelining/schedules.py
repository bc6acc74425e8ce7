"""Runs this process's stage groups in the order of a `torch.distributed.pipelining` schedule. Slow to import.

To torch, each stage group is a stage that takes one tensor and returns one: a packed message. So torch needs to know
nothing about the model, and never runs it to find shapes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from treadle.engine.distributed import Group, detect_lost_worker
from treadle.engine.pipelining.torch_internals import gpipe_on_any_ranks, raised_by_send_or_recv

Forward = Callable[[Tensor], tuple[Tensor | None, Callable[[Tensor], Tensor | None] | None]]
"""A stage group's forward pass: maps the previous group's message to (message for the next group, backward).

`backward` maps the next group's message to one for the previous group. At the pipeline's ends, the input is a dummy.
"""


class Schedule:
    """Runs `count` micro-batches through stage groups on `ranks`, with messages of `sizes` bytes between the groups.

    `kind` is "grouped" (GPipe), "interleaved" (1F1B), or "forward" for no backward pass.
    """

    def __init__(
        self, kind: str, count: int, sizes: Sequence[int], ranks: Sequence[int], group: Group, device: torch.device
    ) -> None:
        self._training = training = kind != "forward"
        self._dummy = torch.zeros(count, 1, device=device)  # torch's schedules require an input and a target.
        self._adapters = {index: _StageAdapter() for index, rank in enumerate(ranks) if rank == group.rank}
        self._is_first, self._has_loss = ranks[0] == group.rank, ranks[-1] == group.rank and training
        shapes = [(1, 1), *((size // 4,) for size in sizes), (1, 1)]
        examples = [torch.empty(s, device=device, requires_grad=training and i > 0) for i, s in enumerate(shapes)]
        stages = [
            PipelineStage(adapter, i, len(ranks), device, (examples[i],), (examples[i + 1],), group=group.handle)
            for i, adapter in self._adapters.items()
        ]
        options: dict[str, Any] = {"loss_fn": (lambda out, _: out.sum()) if training else None, "scale_grads": False}
        if list(ranks) != list(range(group.size)):
            self._schedule = gpipe_on_any_ranks(stages, count, ranks, **options)
        elif kind == "interleaved" and count >= len(ranks):
            self._schedule = Schedule1F1B(stages[0], count, **options)
        else:
            self._schedule = ScheduleGPipe(stages[0], count, **options)

    def run(self, forwards: Mapping[int, Iterator[Forward]]) -> None:
        """Run the schedule. `forwards` maps each local stage group's index to one function per micro-batch."""
        for index, adapter in self._adapters.items():
            adapter.forwards, adapter.error = forwards[index], None
        step = self._schedule.step if self._training else self._schedule.eval
        target = self._dummy if self._has_loss else None
        try:
            with torch.set_grad_enabled(self._training):
                step(*[self._dummy] * self._is_first, target=target, return_outputs=False)
        except RuntimeError as error:
            # torch wraps a stage's exception in a RuntimeError. Raise the original.
            if original := next((adapter.error for adapter in self._adapters.values() if adapter.error), None):
                raise original from original.__cause__
            if raised_by_send_or_recv(error):
                with detect_lost_worker(self._dummy.device.type):
                    raise
            raise


class _StageAdapter(nn.Module):
    """The module that torch sees as a stage. Each call runs the next of `forwards`."""

    forwards: Iterator[Forward]
    error: Exception | None

    def forward(self, message: Tensor) -> Tensor:
        # The empty tensor makes autograd call `backward` even in the first stage, whose input needs no gradient.
        return _StageFunction.apply(message, torch.empty(0, requires_grad=True), self)

    def call_on_bytes(self, function: Callable[[Tensor], Any], message: Tensor) -> Any:
        try:
            return function(message.detach().as_strided([message.numel()], [1]).view(torch.uint8))
        except Exception as error:
            self.error = error
            raise


class _StageFunction(torch.autograd.Function):
    """Runs a `Forward` under autograd. Its bytes are viewed as float32, as torch sends gradients only for floats."""

    @staticmethod
    def forward(ctx: Any, message: Tensor, anchor: Tensor, adapter: _StageAdapter) -> Tensor:
        ctx.adapter = adapter
        sent, ctx.backward_fn = adapter.call_on_bytes(next(adapter.forwards), message)
        return message.new_zeros(1, 1) if sent is None else sent.view(torch.float32)

    @staticmethod
    def backward(ctx: Any, message: Tensor) -> tuple[Tensor | None, None, None]:
        backward_fn, ctx.backward_fn = ctx.backward_fn, None
        sent = ctx.adapter.call_on_bytes(backward_fn, message)
        return None if sent is None else sent.view(torch.float32), None, None
