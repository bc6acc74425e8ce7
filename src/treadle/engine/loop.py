"""The one training loop. `Trainer`, Keras's `fit` and PopART's sessions all drive it."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from treadle.engine.compile import Captured, Compiler, policy
from treadle.engine.core import MicroBatch, Objective, Position, Program, deliver, hardware, restarting, store
from treadle.engine.data import Infeed, Outfeed, Reads, Transfer
from treadle.engine.distributed import ALONE, Team, collectives
from treadle.engine.execution import Updates
from treadle.engine.optim import Updater
from treadle.engine.plan import Plan
from treadle.engine.step import INFERRED, Ledger, Step, Turn

if TYPE_CHECKING:
    from treadle.engine.pipelining import Layer, Pipeline

log = logging.getLogger("treadle")


class Loop:
    """Runs a program by a plan. It moves the program to `device`, which defaults to a GPU where there is one.

    Under torchrun every process makes the same calls, and starts from the first one's weights and seed.
    """

    def __init__(self, program: Program, objective: Objective, plan: Plan, device: torch.device | str | None) -> None:
        self.plan = plan
        self._device = collectives.claim(device)
        self.compiler = Compiler(cuda_graphs=self._on_gpu("cuda_graphs"))
        self._overlap = self._on_gpu("overlap_copies")
        self._dtypes = hardware.dtypes(plan.precision)
        self._program, self._objective = program, objective
        # Automatic splits wait for the first micro-batch.
        self._splitting = plan.stage_count > len(plan.splits) + 1
        self._step = Step(
            program, objective, replace(plan, recompute=False, device_mapping=()) if self._splitting else plan
        )
        self.team = Team(plan, plan.stage_count if self._splitting else len(self._step.stages))
        self._train = Captured(Step.train, "the training step", self.compiler, self._step.watched)
        self._pipeline = None if self._splitting else self._make_pipeline()
        program.place(self._device, self._dtypes.weights)
        everyone = self.team.everyone
        self.position = Position(everyone.from_first(torch.initial_seed) if plan.seed is None else plan.seed)
        everyone.broadcast([*program.weights().values(), *program.state().values()])
        hardware.warn_if_slow(self._dtypes.compute, self._device)
        if plan.check_numerics and plan.compile == "on":
            log.warning("the training step runs uncompiled: check_numerics looks at each layer's values")

    @property
    def compiled(self) -> bool:
        return self.compiler.active and (self._pipeline or self._train).has_graph

    @property
    def reads(self) -> Reads | None:
        """Which micro-batches this process needs, if not all."""
        return self.team.reads if self.team.peers.size > 1 else None

    def infeed(self, batches: Iterable[Any], *, training: bool, ahead: bool = True) -> Infeed:
        limit = self.plan.micro_batch if training else None
        transfer = Transfer(self._device, self._dtypes.data, limit, overlap=self._overlap)
        # On a CPU, a list leaves a thread nothing to wait for, and taking turns with one costs more than the copy.
        ahead = ahead and not (type(batches) in (list, tuple) and self._device.type == "cpu")
        return Infeed(batches, transfer, self.plan.prefetch * self.plan.replicas if ahead else 0, self.reads)

    def updates_in(self, micro_batches: int) -> int:
        return math.ceil(micro_batches / (self.plan.replicas * self.plan.accumulation))

    def execute(
        self, infeed: Infeed, outfeed: Outfeed, updater: Updater, planned: int | None, ends: Callable[[], bool]
    ) -> int:
        """Run one execution, and return its number of samples, which is 0 if the infeed is empty.

        Args:
            planned: The update at which the run will end, if that is known. 0 is a run too short to weigh compiling.
            ends: Asked after each update whether to return to the caller. All processes do if one says so.
        """
        if self._splitting and infeed.has_next():
            self._split(infeed.peek())
        compiler, everyone = self.compiler, self.team.everyone
        compiler.pause_others = infeed.wait_until_full
        updates = Updates(
            self._step, self._train, self._pipeline, self.team, self.position, self._device, updater, outfeed
        )
        steps, samples = self.micro_steps(infeed), 0
        for first in steps:
            if samples and compiler.wanted:
                samples += updates.run(first, steps, compiled=compiler.active)
            else:
                self._choose_compiling(planned)
                if compiler.wanted:
                    updates.mark_weights_changed()
                with self._measuring(planned):
                    samples += updates.run(first, steps, compiled=compiler.active)
            if ends() if everyone.size == 1 else everyone.any(ends()):
                break
        updates.finish()
        if samples:
            self.publish(updater)
        return samples

    def publish(self, updater: Updater) -> None:
        """Bring this process's copy of the other stages' weights up to date, as the end of an execution does."""
        if self._pipeline:
            self._pipeline.holdings.publish(self._step.held(), updater.optimizer)

    def infer(self, step: Sequence[MicroBatch], index: int, *, scored: bool) -> list[tuple[int, Any]]:
        """Run the `index`th micro-step of inference, and return each replica's samples with its scores or output."""
        if self._splitting:
            self._split(step[0])
        held, own = self._step.held(), self.team.replicas
        ledger = Ledger(held, {}, ALONE)
        key = partial(self.position.key, self._device, "inference", self.position.updates)
        turns = [Turn(0, n, [step[n]], key(index * self.plan.replicas + n)) for n in own if n < len(step)]
        ledger.begin_step()
        if self._pipeline:
            self._pipeline.infer(turns, ledger, held, scored=scored)
        else:
            for turn in turns:
                ledger.add(turn, restarting(self._step.infer, ledger.held(0), *turn.batches, turn.key, scored))
        ledger.share(self.team)
        store(held.tallies, ledger.tallies)
        deliver(ledger.rows[0].messages, self.plan.replicas)
        return ledger.rows[0].take([INFERRED])[INFERRED]

    def micro_steps(self, infeed: Infeed) -> Iterator[list[MicroBatch]]:
        while step := list(itertools.islice(infeed, self.plan.replicas)):
            yield step

    def survey(self, batch: MicroBatch) -> "list[Layer]":
        from treadle.engine.pipelining import survey  # Its counter of operations is slow to load.

        return survey(self._program, self._objective, self.plan, batch, self.position.key(self._device))

    def _choose_compiling(self, planned: int | None) -> None:
        plan, position = self.plan, self.position
        if plan.compile == "auto" and not position.auto_compiled:
            position.auto_compiled = policy.repays(position.updates_to_repay, position.updates, planned)
        wanted = position.auto_compiled if plan.compile == "auto" else plan.compile == "on"
        self.compiler.wanted = wanted and not plan.check_numerics

    @contextmanager
    def _measuring(self, planned: int | None) -> Iterator[None]:
        """Measure the update in the block, if `auto` has yet to learn what compiling would save."""
        plan, position, team = self.plan, self.position, self.team
        if plan.compile != "auto" or position.updates_to_repay is not None or position.auto_compiled or planned == 0:
            yield
            return
        with policy.Meter() as meter:
            yield
        passes = plan.accumulation * math.ceil(len(team.replicas) / plan.norm_group)
        position.updates_to_repay = team.everyone.from_first(partial(meter.updates_to_repay, passes))

    def _on_gpu(self, option: str) -> bool:
        if (wanted := getattr(self.plan, option)) and self._device.type != "cuda":
            log.warning("%s has no effect on the device %s", option, self._device)
            return False
        return wanted

    def _split(self, batch: MicroBatch) -> None:
        from treadle.engine.pipelining import balanced

        splits = self.team.everyone.from_first(lambda: balanced(self.survey(batch), self.plan.stage_count))
        log.info("the stages after the first start at %s", ", ".join(splits))
        self._step = Step(self._program, self._objective, replace(self.plan, splits=splits))
        self._splitting, self._pipeline = False, self._make_pipeline()

    def _make_pipeline(self) -> "Pipeline | None":
        if self.team.chain.size == 1:
            return None
        from treadle.engine.pipelining import Pipeline  # torch's pipelining takes seconds to load.

        return Pipeline(self._step, self.plan, self.team, self.compiler, self._device)
