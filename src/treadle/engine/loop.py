"""The one training loop. `Trainer`, Keras's `fit` and PopART's sessions all drive it."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.engine import hardware, payback
from treadle.engine.capture import Captured, Compiler
from treadle.engine.draws import Draws, make_key
from treadle.engine.frame import Message, Sink, Tensors
from treadle.engine.infeed import Infeed, MicroBatch, Transfer
from treadle.engine.objective import Objective
from treadle.engine.outfeed import Outfeed
from treadle.engine.plan import Plan
from treadle.engine.program import Program, restarting
from treadle.engine.statistics import Statistics, store
from treadle.engine.step import Held, Pass, Request, Step
from treadle.engine.update import Updater, accumulate

log = logging.getLogger("treadle")


@dataclass
class Position:
    """Where training stands. With the tensors, this is all that a resumed run needs."""

    seed: int
    updates: int = 0
    skipped: int = 0
    micro_steps: int = 0
    updates_to_repay: int | None = None
    auto_compiled: bool = False


class Loop:
    """Runs a program by a plan. It moves the program to `device`, which defaults to a GPU where there is one."""

    def __init__(self, program: Program, objective: Objective, plan: Plan, device: torch.device | str | None) -> None:
        self.plan = plan
        self.position = Position(torch.initial_seed() if plan.seed is None else plan.seed)
        self.compiler = Compiler()
        self._device = hardware.default_device() if device is None else torch.device(device)
        self._dtypes = hardware.dtypes(plan.precision)
        self._program = program
        self._step = Step(program, objective, plan)
        self._train = Captured(self._step.train, "the training step", self.compiler, self._step.watched)
        self._scale: tuple[float, Tensor] | None = None
        self._idle_key = self._key()
        program.place(self._device, self._dtypes.weights)
        hardware.warn_if_slow(self._dtypes.compute, self._device)
        if plan.check_numerics and plan.compile == "on":
            log.warning("the training step runs uncompiled: check_numerics looks at each layer's values")

    @property
    def compiled(self) -> bool:
        return self.compiler.active and self._train.has_graph

    def infeed(self, batches: Iterable[Any], *, training: bool, ahead: bool = True) -> Infeed:
        transfer = Transfer(self._device, self._dtypes.data, self.plan.micro_batch if training else None)
        return Infeed(batches, transfer, self.plan.prefetch * self.plan.replicas if ahead else 0)

    def updates_in(self, micro_batches: int) -> int:
        return math.ceil(micro_batches / (self.plan.replicas * self.plan.accumulation))

    def execute(
        self, infeed: Infeed, outfeed: Outfeed, updater: Updater, planned: int | None, ends: Callable[[], bool]
    ) -> int:
        """Run one execution, and return its number of samples, which is 0 if the infeed is empty.

        Args:
            planned: The update at which the run will end, if that is known. 0 is a run too short to weigh compiling.
            ends: Asked after each update whether to return to the caller.
        """
        plan, position = self.plan, self.position
        held = self._held()
        dynamic = updater.loss_scale is not None and updater.loss_scale.period is not None
        request = Request(updater.optimizer.begin_execution(held.weights), outfeed.names, dynamic)
        self._train.look_again()
        self.compiler.pause_others = infeed.wait_until_full
        samples = 0
        while infeed.has_next():
            if plan.compile == "auto" and not position.auto_compiled:
                position.auto_compiled = payback.repays(position.updates_to_repay, position.updates, planned)
            wanted = position.auto_compiled if plan.compile == "auto" else plan.compile == "on"
            self.compiler.wanted = wanted and not plan.check_numerics
            unmeasured = plan.compile == "auto" and position.updates_to_repay is None and not wanted and planned != 0
            with payback.Meter() if unmeasured else nullcontext() as meter:
                steps = itertools.islice(_chunks(infeed, plan.replicas), plan.accumulation)
                samples += self._update(steps, held, request, updater, outfeed)
            if meter is not None:
                passes = plan.accumulation * plan.replicas // plan.norm_group
                position.updates_to_repay = meter.updates_to_repay(passes)
            if ends():
                break
        return samples

    def infer(self, step: Sequence[MicroBatch], index: int, *, scored: bool) -> list[Any]:
        """Run the `index`th micro-step of an evaluation or prediction, and return each replica's scores or output."""
        held, results, messages = self._held(), [], []
        for replica, batch in enumerate(step):
            key = self._key("inference", self.position.updates, index * self.plan.replicas + replica)
            result, frame = restarting(self._step.infer, held, batch, key, scored)
            store(held.tallies, frame.new_tallies)
            results.append(result)
            messages += [message._replace(replica=replica) for message in frame.messages]
        self._deliver(messages)
        return results

    def micro_steps(self, infeed: Infeed) -> Iterator[list[MicroBatch]]:
        return _chunks(infeed, self.plan.replicas)

    def _update(
        self, steps: Iterable[list[MicroBatch]], held: Held, request: Request, updater: Updater, outfeed: Outfeed
    ) -> int:
        """Run one update, and return its number of samples. If a pass fails, the model is left as it was."""
        plan, position = self.plan, self.position
        statistics = Statistics(held.state, self._program.pooled_norms)
        full = self._divisor(plan.global_batch, plan.accumulation)
        scale = self._scale_tensor(updater.scale / full)
        gradients: Tensors = {}
        tallies: Tensors = {}
        mail: list[list[Message]] = []
        samples = 0
        for batches in steps:
            named: dict[str, list[Tensor]] = {}
            messages: list[Message] = []
            for first in range(0, len(batches), plan.norm_group):
                now = Held(held.weights, statistics.state, held.tallies | tallies)
                key = self._key(position.micro_steps + len(mail), first) if self._program.draws else self._idle_key
                result = self._run_pass(now, batches[first : first + plan.norm_group], key, scale, request)
                accumulate(gradients, result.gradients)
                statistics.add_group(result.new_state, result.moments)
                tallies |= result.new_tallies
                messages += [message._replace(replica=first + (message.replica or 0)) for message in result.messages]
                for name, tensors in result.named.items():
                    named.setdefault(name, []).extend(tensors)
            statistics.end_step()
            outfeed.add_step(named)
            mail.append(messages)
            samples += sum(batch.samples for batch in batches)

        # Each pass was scaled for a full update. A short one averages over what it has.
        if updater.apply(held.weights, gradients, full / self._divisor(samples, len(mail)), self._rounding):
            statistics.commit()
        else:
            self._note_skipped(request)
        store(held.tallies, tallies)
        position.updates += 1
        position.micro_steps += len(mail)
        for messages in mail:
            self._deliver(messages)
        return samples

    def _run_pass(self, held: Held, group: Sequence[MicroBatch], key: Tensor, scale: Tensor, request: Request) -> Pass:
        # Short batches are too rare to repay compiling.
        short = sum(batch.samples for batch in group) < self.plan.micro_batch * self.plan.norm_group
        return restarting(self._step.train if short else self._train, held, group, key, scale, request)

    def _divisor(self, samples: int, micro_steps: int) -> int:
        return {"mean": samples, "sum": 1, "sum_replicas": micro_steps}[self.plan.reduction]

    def _scale_tensor(self, value: float) -> Tensor:
        """As a tensor, so that a new loss scale does not recompile."""
        if self._scale is None or self._scale[0] != value:
            self._scale = value, torch.tensor(value, dtype=self._dtypes.data, device=self._device)
        return self._scale[1]

    def _note_skipped(self, request: Request) -> None:
        self.position.skipped += 1
        if self.position.skipped == 1 and not request.overflow_expected:
            log.warning("an update with non-finite gradients was skipped; if that goes on, lower the static loss scale")

    def _deliver(self, messages: Sequence[Message]) -> None:
        """Hand one micro-step's messages to their sinks."""
        by_sink: dict[Sink, dict[Any, Any]] = {}
        for sink, replica, content in messages:
            by_sink.setdefault(sink, {})[replica] = content
        for sink, contents in by_sink.items():
            sink(contents, self.plan.replicas)

    def _held(self) -> Held:
        return Held(self._program.weights(), self._program.state(), self._program.tallies())

    def _rounding(self) -> Draws | None:
        return Draws(self._key("rounding", self.position.micro_steps)) if self.plan.stochastic_rounding else None

    def _key(self, *position: object) -> Tensor:
        return make_key(self.position.seed, *position).to(self._device, non_blocking=True)


def _chunks(batches: Iterator[MicroBatch], size: int) -> Iterator[list[MicroBatch]]:
    while chunk := list(itertools.islice(batches, size)):
        yield chunk
