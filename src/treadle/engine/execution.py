"""The updates of one execution: passes are added up, the optimizer steps, and the statistics follow."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile import GraphCache
from treadle.engine.core import HALF_DTYPES, KeyedRNG, MicroBatch, TrainState, copy_into, deliver, with_retries
from treadle.engine.data import Outfeed
from treadle.engine.distributed import Mesh
from treadle.engine.express import Express
from treadle.engine.optim import Updater
from treadle.engine.step import (
    Accumulator,
    ByReplica,
    ForwardBackward,
    MicroStepOutput,
    ModelTensors,
    PassInput,
    PassResult,
    PassSpec,
    merged,
)

if TYPE_CHECKING:
    from treadle.engine.pipelining import PipelineRunner

log = logging.getLogger("treadle")


class UpdateRunner:
    """Made anew for each execution, since the user's code may have changed anything before it."""

    def __init__(
        self,
        step: ForwardBackward,
        train: GraphCache,
        pipeline: "PipelineRunner | None",
        mesh: Mesh,
        train_state: TrainState,
        device: torch.device,
        updater: Updater,
        outfeed: Outfeed,
    ) -> None:
        self._step, self._train, self._pipeline, self._mesh = step, train, pipeline, mesh
        self._train_state, self._device, self._updater, self._outfeed = train_state, device, updater, outfeed
        self._plan, self._model = step.plan, step.model()
        dynamic = updater.loss_scale is not None and updater.loss_scale.period is not None
        self._spec = PassSpec(updater.optimizer.begin_execution(self._model.weights), outfeed.names, dynamic)
        (pipeline or train).refresh_guards()
        self._train_bound = train.bind(step, self._spec, None, self._model.weights)
        self._idle_key = train_state.key(device)
        self._scale: tuple[float, Tensor] | None = None
        self._express = self._make_express()
        # Sending a tensor waits for the device, so the processes exchange their scores only at the end.
        only_scores = bool(outfeed.names) and set(outfeed.names) <= set(step.objective.names)
        self._withheld: list[ByReplica] | None = [] if only_scores and mesh.world.size > 1 else None

    def run(self, first: list[MicroBatch], later: Iterator[list[MicroBatch]], *, compiled: bool) -> int:
        """Run the update that starts with the micro-step `first`, and return its number of samples."""
        if self._express and compiled and self._mesh.is_full(first):
            messages = self._express.update(first, self._key).messages
            self._train_state.updates += 1
            self._train_state.micro_steps += 1
            if messages:
                deliver([message._replace(replica=message.replica or 0) for message in messages], self._plan.replicas)
            return self._plan.global_batch
        if self._express:
            self._express.interrupt()
        return self._update(itertools.chain([first], itertools.islice(later, self._plan.accumulation - 1)))

    def mark_weights_changed(self) -> None:
        """Compiled code changes the weights unseen, and autograd is to refuse a graph that the user built on them."""
        torch.autograd.graph.increment_version([self._model.weights[name] for name in self._spec.trained])

    def finish(self) -> None:
        for parts in zip(*self._mesh.world.all_gather(self._withheld), strict=True) if self._withheld else ():
            self._outfeed.add_step(MicroStepOutput(merged(parts), []).take(self._outfeed.names))

    def _update(self, steps: Iterable[list[MicroBatch]]) -> int:
        """If a pass fails, the model is left as it was."""
        plan, train_state, mesh, pipeline = self._plan, self._train_state, self._mesh, self._pipeline
        model, updater, outfeed = self._model, self._updater, self._outfeed
        accumulator = Accumulator(
            model, self._step.program.pooled_norms, mesh.replica_group, pipeline.parts if pipeline else 1
        )
        full = self._divisor(plan.global_batch, plan.accumulation)
        scale = self._scale_tensor(updater.scale / full)
        if pipeline:
            pipeline.train(self._turns(steps, accumulator), accumulator, model, scale, self._spec)
        else:
            for work in self._turns(steps, accumulator):
                accumulator.add(work, self._run_pass(accumulator.model(work.step), work, scale))
        accumulator.end_steps()
        if self._withheld is not None:
            self._withheld.extend(accumulator.withhold())
        accumulator.share(mesh)
        if pipeline:
            weights, gradients = pipeline.ownership.prepare(model.weights, accumulator.gradients, updater.optimizer)
        else:
            weights, gradients = model.weights, mesh.replica_group.all_reduce(accumulator.gradients)
        accumulator.gradients = {}
        for row in accumulator.rows if mesh.world.size > 1 and self._withheld is None else ():
            outfeed.add_step(row.take(outfeed.names))

        # Each pass was scaled for a full update. A short one averages over what it has.
        unscale = full / self._divisor(accumulator.samples, len(accumulator.rows))
        if updater.apply(weights, gradients, unscale, self._rounding, mesh.pipeline_group):
            for statistics in accumulator.statistics:
                statistics.commit()
        else:
            self._note_skipped()
        copy_into(model.metric_state, accumulator.metric_state)
        train_state.updates += 1
        train_state.micro_steps += len(accumulator.rows)
        for row in accumulator.rows:
            deliver(row.messages, plan.replicas)
        return accumulator.samples

    def _turns(self, steps: Iterable[list[MicroBatch]], accumulator: Accumulator) -> Iterator[PassInput]:
        """A process that is alone feeds each micro-step out before it reads the next, which may wait for that."""
        for batches in steps:
            step = accumulator.begin_step()
            for first, group, sync_group in self._mesh.groups(batches):
                accumulator.samples += sum(batch.samples for batch in group)
                yield PassInput(step, first, group, self._key(step, first - first % self._plan.norm_group), sync_group)
            if self._mesh.world.size == 1:
                self._outfeed.add_step(accumulator.rows[step].take(self._outfeed.names))

    def _run_pass(self, model: ModelTensors, work: PassInput, scale: Tensor) -> PassResult:
        varying = model.state, model.metric_state, work.batches, work.key, scale
        full = self._mesh.is_full(work.batches)
        if full and work.sync_group is None:
            return with_retries(self._train_bound, *varying)
        run = self._train if full else ForwardBackward.train
        return with_retries(run, self._step, self._spec, work.sync_group, model.weights, *varying)

    def _make_express(self) -> Express | None:
        plan, model = self._plan, self._model
        one_pass = self._mesh.world.size == 1 and plan.accumulation == 1 and plan.replicas == plan.norm_group
        narrow = any(weight.dtype in HALF_DTYPES for weight in model.weights.values())
        if not one_pass or narrow or self._updater.loss_scale or self._step.program.pooled_norms:
            return None
        train = self._train.bind(self._step, self._spec, None, *model)
        scale = self._scale_tensor(1 / self._divisor(plan.global_batch, 1))
        return Express(train, model, scale, self._updater.optimizer, self._outfeed)

    def _divisor(self, samples: int, micro_steps: int) -> int:
        return {"mean": samples, "sum": 1, "sum_replicas": micro_steps}[self._plan.reduction]

    def _scale_tensor(self, value: float) -> Tensor:
        """As a tensor, so that a new loss scale does not recompile."""
        if self._scale is None or self._scale[0] != value:
            dtype = hardware.dtypes(self._plan.precision).data
            self._scale = value, torch.tensor(value, dtype=dtype).to(self._device, non_blocking=True)
        return self._scale[1]

    def _note_skipped(self) -> None:
        self._train_state.skipped += 1
        if self._train_state.skipped == 1 and not self._spec.overflow_expected:
            log.warning("an update with non-finite gradients was skipped; if that goes on, lower the static loss scale")

    def _key(self, step: int = 0, replica: int = 0) -> Tensor:
        """`step` counts the micro-steps within the update."""
        if not self._step.program.uses_rng:
            return self._idle_key
        return self._train_state.key(self._device, self._train_state.micro_steps + step, replica)

    def _rounding(self, name: str) -> KeyedRNG | None:
        if not self._plan.stochastic_rounding:
            return None
        return KeyedRNG(self._train_state.key(self._device, "rounding", self._train_state.micro_steps, name))
