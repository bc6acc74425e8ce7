"""The updates of one execution: passes are added up, the optimizer steps, and the statistics follow."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from treadle.engine.compile import Captured
from treadle.engine.core import NARROW, Draws, MicroBatch, Position, deliver, hardware, restarting, store
from treadle.engine.data import Outfeed
from treadle.engine.distributed import Team
from treadle.engine.express import Express
from treadle.engine.optim import Updater
from treadle.engine.step import ByReplica, Held, Ledger, Pass, Request, Row, Step, Turn, merged

if TYPE_CHECKING:
    from treadle.engine.pipelining import Pipeline

log = logging.getLogger("treadle")


class Updates:
    """Made anew for each execution, since the user's code may have changed anything before it."""

    def __init__(
        self,
        step: Step,
        train: Captured,
        pipeline: "Pipeline | None",
        team: Team,
        position: Position,
        device: torch.device,
        updater: Updater,
        outfeed: Outfeed,
    ) -> None:
        self._step, self._train, self._pipeline, self._team = step, train, pipeline, team
        self._position, self._device, self._updater, self._outfeed = position, device, updater, outfeed
        self._plan, self._held = step.plan, step.held()
        dynamic = updater.loss_scale is not None and updater.loss_scale.period is not None
        self._request = Request(updater.optimizer.begin_execution(self._held.weights), outfeed.names, dynamic)
        (pipeline or train).look_again()
        self._train_bound = train.given(step, self._request, None, self._held.weights)
        self._idle_key = position.key(device)
        self._scale: tuple[float, Tensor] | None = None
        self._express = self._make_express()
        # Sending a tensor waits for the device, so the processes exchange their scores only at the end.
        only_scores = bool(outfeed.names) and set(outfeed.names) <= set(step.objective.names)
        self._withheld: list[ByReplica] | None = [] if only_scores and team.everyone.size > 1 else None

    def run(self, first: list[MicroBatch], later: Iterator[list[MicroBatch]], *, compiled: bool) -> int:
        """Run the update that starts with the micro-step `first`, and return its number of samples."""
        if self._express and compiled and self._team.is_full(first):
            messages = self._express.update(first, self._key).messages
            self._position.updates += 1
            self._position.micro_steps += 1
            if messages:
                deliver([message._replace(replica=message.replica or 0) for message in messages], self._plan.replicas)
            return self._plan.global_batch
        if self._express:
            self._express.interrupt()
        return self._update(itertools.chain([first], itertools.islice(later, self._plan.accumulation - 1)))

    def mark_weights_changed(self) -> None:
        """Compiled code changes the weights unseen, and autograd is to refuse a graph that the user built on them."""
        torch.autograd.graph.increment_version([self._held.weights[name] for name in self._request.trained])

    def finish(self) -> None:
        for parts in zip(*self._team.everyone.gather(self._withheld), strict=True) if self._withheld else ():
            self._outfeed.add_step(Row(merged(parts), []).take(self._outfeed.names))

    def _update(self, steps: Iterable[list[MicroBatch]]) -> int:
        """If a pass fails, the model is left as it was."""
        plan, position, team, pipeline = self._plan, self._position, self._team, self._pipeline
        held, updater, outfeed = self._held, self._updater, self._outfeed
        ledger = Ledger(held, self._step.program.pooled_norms, team.peers, pipeline.parts if pipeline else 1)
        full = self._divisor(plan.global_batch, plan.accumulation)
        scale = self._scale_tensor(updater.scale / full)
        if pipeline:
            pipeline.train(self._turns(steps, ledger), ledger, held, scale, self._request)
        else:
            for turn in self._turns(steps, ledger):
                ledger.add(turn, self._run_pass(ledger.held(turn.step), turn, scale))
        ledger.end_steps()
        if self._withheld is not None:
            self._withheld.extend(ledger.withhold())
        ledger.share(team)
        if pipeline:
            weights, gradients = pipeline.holdings.prepare(held.weights, ledger.gradients, updater.optimizer)
        else:
            weights, gradients = held.weights, team.peers.total(ledger.gradients)
        ledger.gradients = {}
        for row in ledger.rows if team.everyone.size > 1 and self._withheld is None else ():
            outfeed.add_step(row.take(outfeed.names))

        # Each pass was scaled for a full update. A short one averages over what it has.
        unscale = full / self._divisor(ledger.samples, len(ledger.rows))
        if updater.apply(weights, gradients, unscale, self._rounding, team.chain):
            for statistics in ledger.statistics:
                statistics.commit()
        else:
            self._note_skipped()
        store(held.tallies, ledger.tallies)
        position.updates += 1
        position.micro_steps += len(ledger.rows)
        for row in ledger.rows:
            deliver(row.messages, plan.replicas)
        return ledger.samples

    def _turns(self, steps: Iterable[list[MicroBatch]], ledger: Ledger) -> Iterator[Turn]:
        """A process that is alone feeds each micro-step out before it reads the next, which may wait for that."""
        for batches in steps:
            step = ledger.begin_step()
            for first, group, span in self._team.groups(batches):
                ledger.samples += sum(batch.samples for batch in group)
                yield Turn(step, first, group, self._key(step, first - first % self._plan.norm_group), span)
            if self._team.everyone.size == 1:
                self._outfeed.add_step(ledger.rows[step].take(self._outfeed.names))

    def _run_pass(self, held: Held, turn: Turn, scale: Tensor) -> Pass:
        varying = held.state, held.tallies, turn.batches, turn.key, scale
        full = self._team.is_full(turn.batches)
        if full and turn.span is None:
            return restarting(self._train_bound, *varying)
        run = self._train if full else Step.train
        return restarting(run, self._step, self._request, turn.span, held.weights, *varying)

    def _make_express(self) -> Express | None:
        plan, held = self._plan, self._held
        one_pass = self._team.everyone.size == 1 and plan.accumulation == 1 and plan.replicas == plan.norm_group
        narrow = any(weight.dtype in NARROW for weight in held.weights.values())
        if not one_pass or narrow or self._updater.loss_scale or self._step.program.pooled_norms:
            return None
        train = self._train.given(self._step, self._request, None, *held)
        scale = self._scale_tensor(1 / self._divisor(plan.global_batch, 1))
        return Express(train, held, scale, self._updater.optimizer, self._outfeed)

    def _divisor(self, samples: int, micro_steps: int) -> int:
        return {"mean": samples, "sum": 1, "sum_replicas": micro_steps}[self._plan.reduction]

    def _scale_tensor(self, value: float) -> Tensor:
        """As a tensor, so that a new loss scale does not recompile."""
        if self._scale is None or self._scale[0] != value:
            dtype = hardware.dtypes(self._plan.precision).data
            self._scale = value, torch.tensor(value, dtype=dtype).to(self._device, non_blocking=True)
        return self._scale[1]

    def _note_skipped(self) -> None:
        self._position.skipped += 1
        if self._position.skipped == 1 and not self._request.overflow_expected:
            log.warning("an update with non-finite gradients was skipped; if that goes on, lower the static loss scale")

    def _key(self, step: int = 0, replica: int = 0) -> Tensor:
        """`step` counts the micro-steps within the update."""
        if not self._step.program.draws:
            return self._idle_key
        return self._position.key(self._device, self._position.micro_steps + step, replica)

    def _rounding(self, name: str) -> Draws | None:
        if not self._plan.stochastic_rounding:
            return None
        return Draws(self._position.key(self._device, "rounding", self._position.micro_steps, name))
