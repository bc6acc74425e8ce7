"""The one training loop. `Trainer`, Keras's `fit` and PopART's sessions all drive it."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine import cluster, hardware, payback
from treadle.engine.capture import Captured, Compiler
from treadle.engine.cluster import ALONE
from treadle.engine.draws import Draws, make_key
from treadle.engine.express import Express
from treadle.engine.frame import Message, Sink
from treadle.engine.infeed import Infeed, MicroBatch, Transfer
from treadle.engine.ledger import ByReplica, Ledger, Row, Turn, merged
from treadle.engine.objective import Objective
from treadle.engine.outfeed import Outfeed
from treadle.engine.plan import Plan
from treadle.engine.program import Program, restarting
from treadle.engine.rounding import NARROW
from treadle.engine.shares import Reads
from treadle.engine.statistics import store
from treadle.engine.step import INFERRED, Held, Pass, Request, Step
from treadle.engine.team import Team
from treadle.engine.update import Updater

if TYPE_CHECKING:
    from treadle.engine.pipeline import Pipeline
    from treadle.engine.survey import Layer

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


class _Work(NamedTuple):
    """What the updates of one execution share."""

    held: Held
    request: Request
    updater: Updater
    outfeed: Outfeed
    train: Callable[..., Pass]
    """`Step.train`, from its state on."""
    withheld: list[ByReplica] | None
    """Scores that the processes exchange only at the end, since sending a tensor waits for the device."""


class Loop:
    """Runs a program by a plan. It moves the program to `device`, which defaults to a GPU where there is one.

    Under torchrun every process makes the same calls, and starts from the first one's weights and seed.
    """

    def __init__(self, program: Program, objective: Objective, plan: Plan, device: torch.device | str | None) -> None:
        self.plan = plan
        self._device = cluster.claim(device)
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
        self._scale: tuple[float, Tensor] | None = None
        program.place(self._device, self._dtypes.weights)
        everyone = self.team.everyone
        self.position = Position(everyone.from_first(torch.initial_seed) if plan.seed is None else plan.seed)
        everyone.broadcast([*program.weights().values(), *program.state().values()])
        self._idle_key = self._key()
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
        plan, position, team = self.plan, self.position, self.team
        if self._splitting and infeed.has_next():
            self._split(infeed.peek())
        held = self._held()
        dynamic = updater.loss_scale is not None and updater.loss_scale.period is not None
        request = Request(updater.optimizer.begin_execution(held.weights), outfeed.names, dynamic)
        (self._pipeline or self._train).look_again()
        self.compiler.pause_others = infeed.wait_until_full
        alone, train = team.everyone.size == 1, self._train.given(self._step, request, None, held.weights)
        only_scores = bool(outfeed.names) and set(outfeed.names) <= set(self._objective.names)
        work = _Work(held, request, updater, outfeed, train, [] if only_scores and not alone else None)
        express = self._express(work)
        steps, samples, size = _chunks(infeed, plan.replicas), 0, plan.global_batch
        for first in steps:
            if not (samples and self.compiler.wanted):
                self._choose_compiling(planned)
            if express and self.compiler.active and team.is_full(first):
                messages = express.update(first).messages
                position.updates += 1
                position.micro_steps += 1
                samples += size
                if messages:
                    self._deliver([message._replace(replica=message.replica or 0) for message in messages])
            else:
                if express:
                    express.interrupt()
                with self._measuring(planned):
                    rest = itertools.islice(steps, plan.accumulation - 1)
                    samples += self._update(itertools.chain([first], rest), work)
            if ends() if alone else team.everyone.any(ends()):
                break
        for parts in zip(*team.everyone.gather(work.withheld), strict=True) if work.withheld else ():
            outfeed.add_step(Row(merged(parts), []).take(outfeed.names))
        if samples:
            self.publish(updater)
        return samples

    def publish(self, updater: Updater) -> None:
        """Bring this process's copy of the other stages' weights up to date, as the end of an execution does."""
        if self._pipeline:
            self._pipeline.holdings.publish(self._held(), updater.optimizer)

    def infer(self, step: Sequence[MicroBatch], index: int, *, scored: bool) -> list[tuple[int, Any]]:
        """Run the `index`th micro-step of inference, and return each replica's samples with its scores or output."""
        if self._splitting:
            self._split(step[0])
        held, own = self._held(), self.team.replicas
        ledger = Ledger(held, {}, ALONE)
        key = partial(self._key, "inference", self.position.updates)
        turns = [Turn(0, n, [step[n]], key(index * self.plan.replicas + n)) for n in own if n < len(step)]
        ledger.begin_step()
        if self._pipeline:
            self._pipeline.infer(turns, ledger, held, scored=scored)
        else:
            for turn in turns:
                ledger.add(turn, restarting(self._step.infer, ledger.held(0), *turn.batches, turn.key, scored))
        ledger.share(self.team)
        store(held.tallies, ledger.tallies)
        self._deliver(ledger.rows[0].messages)
        return ledger.rows[0].take([INFERRED])[INFERRED]

    def micro_steps(self, infeed: Infeed) -> Iterator[list[MicroBatch]]:
        return _chunks(infeed, self.plan.replicas)

    def survey(self, batch: MicroBatch) -> "list[Layer]":
        from treadle.engine.survey import survey  # Its counter of operations is slow to load.

        return survey(self._program, self._objective, self.plan, batch, self._idle_key)

    def _choose_compiling(self, planned: int | None) -> None:
        plan, position = self.plan, self.position
        if plan.compile == "auto" and not position.auto_compiled:
            position.auto_compiled = payback.repays(position.updates_to_repay, position.updates, planned)
        wanted = position.auto_compiled if plan.compile == "auto" else plan.compile == "on"
        self.compiler.wanted = wanted and not plan.check_numerics

    @contextmanager
    def _measuring(self, planned: int | None) -> Iterator[None]:
        """Measure the update in the block, if `auto` has yet to learn what compiling would save."""
        plan, position, team = self.plan, self.position, self.team
        if plan.compile != "auto" or position.updates_to_repay is not None or position.auto_compiled or planned == 0:
            yield
            return
        with payback.Meter() as meter:
            yield
        passes = plan.accumulation * math.ceil(len(team.replicas) / plan.norm_group)
        position.updates_to_repay = team.everyone.from_first(partial(meter.updates_to_repay, passes))

    def _update(self, steps: Iterable[list[MicroBatch]], work: _Work) -> int:
        """Run one update, and return its number of samples. If a pass fails, the model is left as it was."""
        plan, position, team, pipeline = self.plan, self.position, self.team, self._pipeline
        held, request, updater, outfeed, *_ = work
        ledger = Ledger(held, self._program.pooled_norms, team.peers, pipeline.parts if pipeline else 1)
        full = self._divisor(plan.global_batch, plan.accumulation)
        scale = self._scale_tensor(updater.scale / full)
        if pipeline:
            pipeline.train(self._turns(steps, ledger, outfeed), ledger, held, scale, request)
        else:
            for turn in self._turns(steps, ledger, outfeed):
                ledger.add(turn, self._run_pass(ledger.held(turn.step), turn, scale, work))
        ledger.end_steps()
        if work.withheld is not None:
            work.withheld.extend(ledger.withhold())
        ledger.share(team)
        if pipeline:
            weights, gradients = pipeline.holdings.prepare(held.weights, ledger.gradients, updater.optimizer)
        else:
            weights, gradients = held.weights, team.peers.total(ledger.gradients)
        ledger.gradients = {}
        for row in ledger.rows if team.everyone.size > 1 and work.withheld is None else ():
            outfeed.add_step(row.take(outfeed.names))

        # Each pass was scaled for a full update. A short one averages over what it has.
        unscale = full / self._divisor(ledger.samples, len(ledger.rows))
        if updater.apply(weights, gradients, unscale, self._rounding, team.chain):
            for statistics in ledger.statistics:
                statistics.commit()
        else:
            self._note_skipped(request)
        store(held.tallies, ledger.tallies)
        position.updates += 1
        position.micro_steps += len(ledger.rows)
        for row in ledger.rows:
            self._deliver(row.messages)
        return ledger.samples

    def _express(self, work: _Work) -> Express | None:
        plan, (held, request, updater, outfeed, *_) = self.plan, work
        one_pass = self.team.everyone.size == 1 and plan.accumulation == 1 and plan.replicas == plan.norm_group
        narrow = any(weight.dtype in NARROW for weight in held.weights.values())
        if not one_pass or narrow or updater.loss_scale or self._program.pooled_norms:
            return None
        train = self._train.given(self._step, request, None, *held)
        scale = self._scale_tensor(1 / self._divisor(plan.global_batch, 1))
        return Express(train, held, scale, lambda: self._key(self.position.micro_steps, 0), updater.optimizer, outfeed)

    def _turns(self, steps: Iterable[list[MicroBatch]], ledger: Ledger, outfeed: Outfeed) -> Iterator[Turn]:
        """A process that is alone feeds each micro-step out before it reads the next, which may wait for that."""
        for batches in steps:
            step = ledger.begin_step()
            for first, group, span in self.team.groups(batches):
                place = self.position.micro_steps + step, first - first % self.plan.norm_group
                ledger.samples += sum(batch.samples for batch in group)
                yield Turn(step, first, group, self._key(*place) if self._program.draws else self._idle_key, span)
            if self.team.everyone.size == 1:
                outfeed.add_step(ledger.rows[step].take(outfeed.names))

    def _run_pass(self, held: Held, turn: Turn, scale: Tensor, work: _Work) -> Pass:
        varying = held.state, held.tallies, turn.batches, turn.key, scale
        full = self.team.is_full(turn.batches)
        if full and turn.span is None:
            return restarting(work.train, *varying)
        run = self._train if full else Step.train
        return restarting(run, self._step, work.request, turn.span, held.weights, *varying)

    def _on_gpu(self, option: str) -> bool:
        if (wanted := getattr(self.plan, option)) and self._device.type != "cuda":
            log.warning("%s has no effect on the device %s", option, self._device)
            return False
        return wanted

    def _split(self, batch: MicroBatch) -> None:
        from treadle.engine.survey import balanced

        splits = self.team.everyone.from_first(lambda: balanced(self.survey(batch), self.plan.stage_count))
        log.info("the stages after the first start at %s", ", ".join(splits))
        self._step = Step(self._program, self._objective, replace(self.plan, splits=splits))
        self._splitting, self._pipeline = False, self._make_pipeline()

    def _make_pipeline(self) -> "Pipeline | None":
        if self.team.chain.size == 1:
            return None
        from treadle.engine.pipeline import Pipeline  # torch's pipelining takes seconds to load.

        return Pipeline(self._step, self.plan, self.team, self.compiler, self._device)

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

    def _rounding(self, name: str) -> Draws | None:
        return Draws(self._key("rounding", self.position.micro_steps, name)) if self.plan.stochastic_rounding else None

    def _key(self, *position: object) -> Tensor:
        key = make_key(self.position.seed, *position)
        return key if key.device == self._device else key.to(self._device, non_blocking=True)


def _chunks(batches: Iterator[MicroBatch], size: int) -> Iterator[list[MicroBatch]]:
    while chunk := list(itertools.islice(batches, size)):
        yield chunk
