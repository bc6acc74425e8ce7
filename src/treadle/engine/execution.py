"""One update: compute the gradients, step the optimizer, and commit the model's new state."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile import GraphCache, flatten_with_signature
from treadle.engine.core import KeyedRNG, Message, MicroBatch, Tensors, TrainState, copy_into, deliver, with_retries
from treadle.engine.data import Outfeed
from treadle.engine.distributed import GradientExchange, Mesh
from treadle.engine.means import with_densities
from treadle.engine.optim import Updater, run_grad_hooks
from treadle.engine.pipelining import PipelineRunner
from treadle.engine.sharding import Sharder
from treadle.engine.step import (
    Accumulator,
    ForwardBackward,
    MicroStepOutput,
    PassInput,
    PassResult,
    PassSpec,
    PythonState,
)

log = logging.getLogger("treadle")

OVERLAPPING_DEVICES = {"cuda"}
"""Where gradients are summed during the backward pass. On a CPU that would compete with the pass for the same cores."""


class UpdateRunner:
    """Runs the updates of one execution. Each execution gets a new one, since user code may have changed the model."""

    def __init__(
        self,
        step: ForwardBackward,
        train: GraphCache,
        pipeline: PipelineRunner | None,
        sharder: Sharder | None,
        mesh: Mesh,
        train_state: TrainState,
        device: torch.device,
        updater: Updater,
        outfeed: Outfeed,
    ) -> None:
        self._step, self._train, self._pipeline, self._mesh = step, train, pipeline, mesh
        self._train_state, self._device, self._updater, self._outfeed = train_state, device, updater, outfeed
        plan, model = self._plan, self._model = step.plan, step.model()
        dynamic = updater.loss_scale is not None and updater.loss_scale.period is not None
        self._spec = PassSpec(updater.optimizer.begin_execution(model.weights), outfeed.names, dynamic)
        if pipeline:
            pipeline.refresh_guards()
        self._sharder = sharder
        if sharder:
            sharder.check(updater.optimizer)
        # Batch norms that span processes have collectives of their own, whose order the exchange could upset.
        self._overlaps = device.type in OVERLAPPING_DEVICES and not pipeline and mesh.replica_group.size > 1
        self._overlaps &= plan.norm_group <= len(mesh.replicas)
        self._train_on_weights = train.bind(step, self._spec, None, model.weights)
        self._train_on_model = train.bind(step, self._spec, None, *model)
        self._unused_key = train_state.key(device)
        self._full_divisor = self._used_divisor = self._divisor(plan.global_batch, plan.accumulation)
        self._scale: tuple[float, Tensor] | None = None
        one_pass = mesh.world.size == 1 and plan.accumulation == 1 and plan.replicas == plan.norm_group
        self._whole_batch_means = step.needs_densities
        self._needs_accumulator = (
            not one_pass
            or self._whole_batch_means
            or updater.wraps_step(model.weights)
            or bool(step.program.pooled_norms)
        )
        # A data source may wait for a micro-step's outputs. They can go out at once unless the passes may run again.
        self._feeds_out_early = mesh.world.size == 1 and not (
            self._whole_batch_means or updater.optimizer.needs_closure
        )
        # A compiled pass has no side effects, so running it again does no harm. All processes must decide alike.
        self._compiled = self._whole_batch_means and not mesh.world.any(not (pipeline or train).has_graph)
        self._last_signature: object = None
        """The input signature of the previous update, if that was one compiled pass."""
        # If the outfeed has only the loss and metrics, gather them once per execution, since a gather blocks the host.
        only_scores = bool(outfeed.names) and set(outfeed.names) <= set(step.objective.names)
        self._deferred_scores: list[MicroStepOutput] | None = [] if only_scores and mesh.world.size > 1 else None

    def run(self, first: list[MicroBatch], later: Iterator[list[MicroBatch]]) -> int:
        """Run the update that starts with the micro-step `first`, and return its number of samples.

        If a forward or backward pass fails, the model is left as it was.
        """
        model, updater = self._model, self._updater
        updater.optimizer.last_gradients = None
        if self._sharder:
            self._sharder.release()
        if updater.optimizer.needs_closure:
            return self._run_with_closure([*self._micro_steps(first, later)])
        if self._needs_accumulator or not self._mesh.is_full(first):
            accumulator = self._accumulate(self._micro_steps(first, later))
            self._feed_out(accumulator)
            weights, result, unscale = self._reduce(accumulator)
            samples, messages, repeated = (
                accumulator.samples,
                [output.messages for output in accumulator.outputs],
                False,
            )
            del accumulator
        else:
            result, repeated = self._single_pass(first)
            weights, samples, messages, unscale = model.weights, self._plan.global_batch, [result.messages], 1.0

        if repeated:
            updater.optimizer.repeat_step(weights, result.gradients)
        elif not self._apply(weights, result.gradients, unscale):
            self._count_skipped()
            result.new_state.clear()

        if result.new_state:
            copy_into(model.state, result.new_state)
        if result.new_metric_state:
            copy_into(model.metric_state, result.new_metric_state)
        self._end_update(messages)
        return samples

    def mark_weights_changed(self) -> None:
        """Bump the weights' version counters, which compiled code skips, so that autograd notices that they changed."""
        torch.autograd.graph.increment_version([self._model.weights[name] for name in self._spec.trained])

    def finish(self) -> None:
        deferred = self._deferred_scores
        for parts in zip(*self._mesh.world.all_gather(deferred), strict=True) if deferred else ():
            self._outfeed.add_step(MicroStepOutput.merge(parts).take())

    def _apply(self, weights: Tensors, gradients: Tensors, unscale: float) -> bool:
        if self._sharder:
            return self._sharder.apply(self._updater, self._spec.trained, gradients, unscale, self._rounding)
        return self._updater.apply(weights, gradients, unscale, self._rounding, self._mesh.pipeline_group)

    def _end_update(self, messages: list[list[Message]]) -> None:
        """Count an update, and deliver each of its micro-steps' messages."""
        self._train_state.updates += 1
        self._train_state.micro_steps += len(messages)
        for sent in messages:
            if sent:
                deliver(sent, self._plan.replicas)

    def _micro_steps(self, first: list[MicroBatch], later: Iterator[list[MicroBatch]]) -> Iterator[list[MicroBatch]]:
        return itertools.chain([first], itertools.islice(later, self._plan.accumulation - 1))

    def _run_with_closure(self, steps: list[list[MicroBatch]]) -> int:
        """Run an update whose optimizer asks for the loss and gradients several times. The first time is fed out."""
        first: list[tuple[int, list[list[Message]]]] = []

        def closure() -> tuple[Tensor, Tensors]:
            losses: list[Tensor] = []
            accumulator = self._accumulate(steps, losses)
            if not first:
                self._feed_out(accumulator)
                first.append((accumulator.samples, [output.messages for output in accumulator.outputs]))
            weights, result, unscale = self._reduce(accumulator)
            copy_into(self._model.state, result.new_state)  # As in a plain loop, each forward pass moves batch norms.
            gradients, remaining = run_grad_hooks(weights, result.gradients, unscale)
            loss = self._mesh.replica_group.all_reduce({"loss": torch.stack(losses).sum()} if losses else {})["loss"]
            return loss * unscale / self._used_divisor, {name: each * remaining for name, each in gradients.items()}

        self._updater.optimizer.step_with_closure(self._model.weights, closure)
        [(samples, messages)] = first
        self._end_update(messages)
        return samples

    def _single_pass(self, group: list[MicroBatch]) -> tuple[PassResult, bool]:
        """Run an update's only pass, without an `Accumulator`, whose overhead exceeds a small model's kernel time.

        Also returns whether the pass reused the previous update's graph, in which case the optimizer can reuse its own.
        """
        train, scale = self._train_on_model, self._scale_tensor(1 / self._full_divisor)
        tensors, signature = flatten_with_signature(group) if self._train.compiler.active else ([], None)
        if (
            train.graph is not None
            and signature
            and signature == self._last_signature
            and (not train.guard or train.guard())
        ):
            # Hashing a key takes a tenth of a small model's update, so skip it if the graph does not read the key.
            result = train.graph([*tensors, self._key() if train.inputs_used[-2] else self._unused_key, scale])
            self._outfeed.add_step(result.named, copy=False)
            return result, True
        result = with_retries(train, group, self._key(), scale)
        self._outfeed.add_step(result.named)
        self._last_signature = signature
        return result, False

    def _accumulate(self, steps: Iterable[list[MicroBatch]], losses: list[Tensor] | None = None) -> Accumulator:
        """Run an update's passes, with each loss divided by the whole batch's count. See `means/densities.py`."""
        if self._whole_batch_means or self._plan.accumulation == 1:
            steps = list(steps)
        if not self._whole_batch_means:
            return self._run_passes(steps, losses)
        densities, device = self._step.densities, self._device
        before = None
        if densities.uneven is False and (self._compiled or not densities.has_sites):
            expected = densities.unknown(device)
        else:
            local = [batch for step in steps for batch in step if batch.samples]
            expected = densities.predict(local, self._model.state, self._mesh.replica_group, device)
            if densities.mispredicted and not self._compiled:
                self._train.compiler.wait_for_infeed()  # Undoing a run must not undo the data source's random draws.
                before = PythonState(
                    each.holder for each in (*self._step.program.guarded(), *self._step.objective.guarded())
                )
        accumulator = self._run_passes([with_densities(step, expected) for step in steps], losses)
        if (true := densities.correct(accumulator.counts, device)) is None:
            return accumulator
        del accumulator
        if before:
            before.restore()
        return self._run_passes([with_densities(step, true) for step in steps], losses)

    def _run_passes(self, steps: Iterable[list[MicroBatch]], losses: list[Tensor] | None) -> Accumulator:
        """Run each pass once, and sum the results. `losses` is filled with each replica's share of the summed loss."""
        mesh, pipeline, model = self._mesh, self._pipeline, self._model
        self._last_signature = None
        parts = pipeline.local_group_count if pipeline else 1
        accumulator = Accumulator(model, self._step.program.pooled_norms, mesh.replica_group, parts)
        self._used_divisor = self._full_divisor
        if isinstance(steps, list) and mesh.world.size == 1:  # So that an activation's hook sees its true gradient.
            self._used_divisor = self._divisor(sum(batch.samples for step in steps for batch in step), len(steps))
        scale = self._scale_tensor(self._updater.scale / self._used_divisor)
        if pipeline:
            pipeline.train(self._passes(steps, accumulator), accumulator, model, scale, self._spec)
        else:
            if losses:
                losses.clear()
            exchange = self._new_exchange()
            for work in self._passes(steps, accumulator, exchange):
                accumulator.add(work, result := self._run_pass(work, accumulator, scale, exchange))
                if losses is not None:
                    losses += map(torch.mul, result.named["loss"], self._step.loss_weights(work.batches))
            accumulator.exchanged = exchange.sums() if exchange else {}
        accumulator.finish(mesh, gather_named=self._deferred_scores is None)
        return accumulator

    def _new_exchange(self) -> GradientExchange | None:
        if self._sharder:
            return self._sharder.exchange()
        return (
            GradientExchange(self._mesh.replica_group) if self._overlaps and not self._train.compiler.enabled else None
        )

    def _exchanges_in(self, step: int) -> bool:
        """A sharded run sums each pass's gradients, to free them. Any other waits for an update's last micro-step."""
        return bool(self._sharder) or step == self._plan.accumulation - 1

    def _feed_out(self, accumulator: Accumulator) -> None:
        if self._deferred_scores is not None:
            self._deferred_scores.extend(accumulator.local_named)
        elif not self._feeds_out_early:
            for output in accumulator.outputs:
                self._outfeed.add_step(output.take())

    def _reduce(self, accumulator: Accumulator) -> tuple[Tensors, PassResult, float]:
        """Return the weights that this process updates, the sum over all processes, and the gradients' multiplier."""
        weights, gradients = self._model.weights, accumulator.gradients
        if self._pipeline:
            weights, gradients = self._pipeline.ownership.reduce_gradients(weights, gradients, self._updater.optimizer)
        else:
            accumulator.gradients = self._mesh.replica_group.all_reduce(gradients)
            accumulator.add_gradients(accumulator.exchanged)
            gradients = {
                name: accumulator.gradients[name] for name in self._spec.trained if name in accumulator.gradients
            }
        # The passes may have divided the loss as for a full update, so correct that if the data ran out early.
        unscale = self._used_divisor / self._divisor(accumulator.samples, len(accumulator.outputs))
        return weights, PassResult(gradients, accumulator.new_state, accumulator.metric_state, {}, {}, []), unscale

    def _passes(
        self, steps: Iterable[list[MicroBatch]], accumulator: Accumulator, exchange: GradientExchange | None = None
    ) -> Iterator[PassInput]:
        for batches in steps:
            step = accumulator.begin_step()
            for first, group, sync_group in self._mesh.norm_groups(batches):
                accumulator.samples += sum(batch.samples for batch in group)
                yield PassInput(step, first, group, self._key(step, first - first % self._plan.norm_group), sync_group)
            if exchange and self._exchanges_in(step):
                accumulator.model(step)  # A process without a pass must first join the last step's collectives.
                exchange.drain(accumulator.gradients)
            if self._feeds_out_early:
                self._outfeed.add_step(accumulator.outputs[step].take())

    def _run_pass(
        self, work: PassInput, accumulator: Accumulator, scale: Tensor, exchange: GradientExchange | None
    ) -> PassResult:
        model = accumulator.model(work.step)
        varying = model.state, model.metric_state, work.batches, work.key, scale
        if exchange and self._exchanges_in(work.step) and not self._train.compiler.enabled:
            is_last = work.first + self._plan.norm_group >= self._mesh.replicas.stop
            sink = partial(accumulator.send, exchange) if self._sharder or is_last else None
            with self._sharder.training(exchange) if self._sharder else nullcontext():
                return with_retries(self._step.train, self._spec, work.sync_group, model.weights, *varying, sink)
        full = self._mesh.is_full(work.batches)
        if full and work.sync_group is None:
            return with_retries(self._train_on_weights, *varying)
        run = self._train if full else ForwardBackward.train
        return with_retries(run, self._step, self._spec, work.sync_group, model.weights, *varying)

    def _divisor(self, samples: int, micro_steps: int) -> int:
        return {"mean": samples, "sum": 1, "sum_replicas": micro_steps}[self._plan.reduction]

    def _scale_tensor(self, value: float) -> Tensor:
        """Return `value`, the loss's multiplier, as a tensor, so that a new loss scale causes no recompilation."""
        if self._scale is None or self._scale[0] != value:
            dtype = hardware.dtypes(self._plan.precision).data
            self._scale = value, torch.full((), value, dtype=dtype, device=self._device)
        return self._scale[1]

    def _count_skipped(self) -> None:
        self._train_state.skipped += 1
        if self._train_state.skipped == 1 and not self._spec.overflow_expected:
            log.warning("an update with non-finite gradients was skipped; if that goes on, lower the static loss scale")

    def _key(self, step: int = 0, replica: int = 0) -> Tensor:
        """Return the RNG key of a pass. `step` is the index of its micro-step within the update."""
        if not self._step.program.uses_rng:
            return self._unused_key
        return self._train_state.key(self._device, self._train_state.micro_steps + step, replica)

    def _rounding(self, name: str) -> KeyedRNG | None:
        if not self._plan.stochastic_rounding:
            return None
        return KeyedRNG(self._train_state.key(self._device, "rounding", self._train_state.micro_steps, name))
