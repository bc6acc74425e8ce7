"""The one training loop. `Trainer`, Keras's `fit` and PopART's sessions all drive it."""

import itertools
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch

from treadle.engine import hardware
from treadle.engine.compile import Compiler, GraphCache, can_compile_for, policy, why_no_inductor
from treadle.engine.core import (
    MicroBatch,
    Objective,
    Program,
    TrainState,
    backend_flags,
    copy_into,
    deliver,
    has_grad_hooks,
    with_retries,
)
from treadle.engine.data import BatchAxis, Infeed, Outfeed, ShardFilter, Transfer
from treadle.engine.distributed import SINGLE_PROCESS, Mesh, Shards, select_device
from treadle.engine.execution import UpdateRunner
from treadle.engine.inference import InferenceRunner
from treadle.engine.means import Report, with_densities
from treadle.engine.optim import Updater
from treadle.engine.pipelining import LayerCost, PipelineRunner, balanced_splits, survey
from treadle.engine.plan import Plan
from treadle.engine.sharding import Sharder, restore_released
from treadle.engine.step import (
    INFERRED,
    Accumulator,
    ForwardBackward,
    PassInput,
    pass_guards,
)

log = logging.getLogger("treadle")
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _with_backend_flags(method: Callable[_P, _R]) -> Callable[_P, _R]:
    @wraps(method)
    def scoped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        loop: Any = args[0]
        with backend_flags(loop.plan.precision):
            return method(*args, **kwargs)

    return scoped


class Loop:
    """Trains a `Program` as a `Plan` says. It moves the program to `device`, by default a GPU if there is one.

    Under torchrun every process makes the same calls, and starts from rank 0's weights and seed.
    """

    def __init__(self, program: Program, objective: Objective, plan: Plan, device: torch.device | str | None) -> None:
        self.plan = plan
        self._device = select_device(hardware.device_for(plan.precision, device))
        self.compiler = Compiler(cuda_graphs=self._gpu_option("cuda_graphs"), updates=lambda: self.train_state.updates)
        self._overlap = self._gpu_option("overlap_copies")
        self._dtypes = hardware.dtypes(plan.precision)
        self._program, self._objective = program, objective
        self._scores_have_counts = True
        self.batch_axis = BatchAxis()
        # `Plan(stages=N)` chooses its splits when the first micro-batch arrives.
        self._needs_split = plan.stage_count > len(plan.splits) + 1
        step_plan = replace(plan, recompute=False, device_mapping=()) if self._needs_split else plan
        self._step = ForwardBackward(program, objective, step_plan)
        self.mesh = Mesh(plan, plan.stage_count if self._needs_split else len(self._step.stages))
        restore_released(program.weights())
        self.sharder: Sharder | None = None
        if plan.shard != "none" and self.mesh.replica_group.size > 1:
            shards = Shards(self.mesh.replica_group, self._device)
            self.sharder = Sharder(program, shards, self.compiler, pages_weights=plan.shard == "weights")
        self._pages_weights = bool(self.sharder and self.sharder.pages_weights)
        self._set_up()
        world = self.mesh.world
        self.train_state = TrainState(world.from_rank_zero(torch.initial_seed) if plan.seed is None else plan.seed)
        hardware.warn_if_slow(self._dtypes.compute, self._device)
        if plan.check_numerics and plan.compile == "on":
            log.warning("the training step runs uncompiled: check_numerics inspects each layer's values")
        if self._pages_weights and plan.compile == "on":
            log.warning("the training step runs uncompiled: shard='weights' gathers each weight as it is used")

    def _set_up(self) -> None:
        program = self._program
        guards = pass_guards(self._step, self._device)
        # If one rank's pass cannot be compiled, its optimizer step still is, so that all ranks' weights round alike.
        optional = self.mesh.world.size > 1
        self._train = GraphCache(ForwardBackward.train, "the training step", self.compiler, guards, optional=optional)
        self._inference = InferenceRunner(self._step, self.compiler, self._device)
        self._pipeline = None if self._needs_split else self._make_pipeline()
        if self.sharder:
            self.sharder.place(self._dtypes.weights)
        else:
            program.place(self._device, self._dtypes.weights)
        self.mesh.world.broadcast([*program.weights().values(), *program.state().values()])

    def refresh(self) -> None:
        """Adopt any layers that user code has added or replaced, such as a new head. They get rank 0's weights."""
        self.restore_weights()
        if self._program.refresh():
            self._step = ForwardBackward(self._program, self._objective, self._step.plan)
            self._set_up()

    @property
    def compiled(self) -> bool:
        return self.compiler.active and (self._pipeline or self._train).has_graph

    @property
    def shard_filter(self) -> ShardFilter | None:
        """Selects the micro-batches that this process reads. None if it reads them all."""
        return self.mesh.owns_micro_batch if self.mesh.replica_group.size > 1 else None

    def infeed(self, batches: Iterable[Any], *, training: bool, ahead: bool = True) -> Infeed:
        transfer = Transfer(
            self._device,
            self._dtypes.data,
            self.plan.micro_batch,
            limit=training,
            overlap=self._overlap,
            axis=self.batch_axis,
        )
        # Don't prefetch a list on a CPU: there is no I/O to hide, and switching threads costs more than the copy.
        ahead = ahead and not (type(batches) in (list, tuple) and self._device.type == "cpu")
        infeed = Infeed(batches, transfer, self.plan.prefetch * self.plan.replicas if ahead else 0, self.shard_filter)
        self.compiler.wait_for_infeed = infeed.wait_until_full  # Trial passes wait too, also in inference.
        state, planned = self.train_state, operator.length_hint(batches) // self.mesh.replica_group.size
        self._inference.begin(planned, training_is_traced=state.auto_traced or state.auto_compiled)
        return infeed

    def updates_in(self, micro_batches: int) -> int:
        return math.ceil(micro_batches / (self.plan.replicas * self.plan.accumulation))

    @_with_backend_flags
    def execute(
        self, infeed: Infeed, outfeed: Outfeed, updater: Updater, planned: int | None, ends: Callable[[], bool]
    ) -> int:
        """Run updates until `ends()` or the end of the data, which is one execution. Return its number of samples.

        Args:
            planned: The update at which the run will end, if known, for `compile="auto"`. 0 means too short to compile.
            ends: Called after each update. If it is true on any process, all of them return.
        """
        if self._needs_split and infeed.has_next():
            self._split(infeed.peek())
        compiler, world = self.compiler, self.mesh.world
        compiler.wait_for_infeed = infeed.wait_until_full
        hooked = self._objective.has_observer or any(map(has_grad_hooks, self._program.weights().values()))
        compiler.runs_user_code = hooked or not (infeed.in_memory and updater.optimizer.is_plain())
        runners = self._step, self._train, self._pipeline, self.sharder
        start = partial(UpdateRunner, *runners, self.mesh, self.train_state, self._device, updater)
        updates = start(outfeed)
        if self._step.needs_densities:  # Then an update starts by reading all of its data.
            infeed.read_further_ahead(self.plan.accumulation * self.plan.replicas)
        steps, samples, decide_at, state = self.micro_steps(infeed), 0, 0.0, self.train_state
        for first in steps:
            if state.updates < decide_at:
                samples += updates.run(first, steps)
            else:
                if not samples:
                    updater.optimizer.zero_grad()
                self._decide_on_compiling(planned)
                if samples and compiler.enabled:  # The runner may hold a graph from before Inductor was chosen.
                    updates.finish()
                    updates = start(outfeed)
                if compiler.enabled:
                    updates.mark_weights_changed()
                decide_at = self._next_decision(planned)
                with self._counting_ops() if decide_at == 0 else nullcontext():
                    samples += updates.run(first, steps)
            if ends() if world.size == 1 else world.any(ends()):
                break
        updates.finish()
        if samples:
            updater.optimizer.end_execution()
            self.broadcast_weights(updater)
        return samples

    def restore_weights(self) -> None:
        """Join any sharded weights. An execution does so at its end, unless an error ends it."""
        if self.sharder:
            self.sharder.restore()

    def broadcast_weights(self, updater: Updater) -> None:
        self.restore_weights()
        if self._pipeline:
            self._pipeline.ownership.broadcast_weights(self._step.model(), updater.optimizer)

    def infer(self, step: Sequence[MicroBatch], index: int, *, scored: bool) -> list[tuple[int, Any]]:
        """Run micro-step number `index` of inference. Return (sample count, scores or output) for each replica."""
        accumulator = self._run_inference(step, index, scored)
        copy_into(self._program.metric_state(), accumulator.metric_state)
        deliver(accumulator.outputs[0].messages, self.plan.replicas)
        return accumulator.outputs[0].take()[INFERRED]

    def steps_to_score(self, infeed: Infeed) -> Iterator[list[MicroBatch]]:
        """Like `micro_steps`, but each loss will divide by the count of a global batch, as it does in training.

        The counts come from a first run of each batch, which is skipped once a batch has shown that there are none.
        """
        steps, index = self.micro_steps(infeed), 0
        while self._step.needs_densities and self._scores_have_counts:
            if not (batch := list(itertools.islice(steps, self.plan.accumulation))):
                return
            reports = self._count(batch, index)
            self._scores_have_counts, index = any(report.means for report in reports), index + len(batch)
            densities = self._step.densities.true(reports, self._device)
            yield from (with_densities(step, densities) for step in batch)
        yield from steps

    def _count(self, steps: Sequence[Sequence[MicroBatch]], first: int) -> list[Report]:
        unknown, counts = self._step.densities.unknown(self._device), []
        self._objective.only_counting = True
        try:
            for index, step in enumerate(steps, first):
                counts += self._run_inference(with_densities(step, unknown), index, scored=True).counts
        finally:
            self._objective.only_counting = False
        return counts

    @_with_backend_flags
    def _run_inference(self, step: Sequence[MicroBatch], index: int, scored: bool) -> Accumulator:
        if self._needs_split:
            self._split(step[0])
        self.restore_weights()
        model, local = self._step.model(), self.mesh.replicas
        accumulator = Accumulator(model, {}, SINGLE_PROCESS)
        key = partial(self.train_state.key, self._device, "inference", self.train_state.updates)
        passes = [PassInput(0, n, [step[n]], key(index * self.plan.replicas + n)) for n in local if n < len(step)]
        accumulator.begin_step()
        if self._pipeline:
            self._pipeline.infer(passes, accumulator, model, scored=scored)
        else:
            run = self._step.infer if self.sharder and self.sharder.has_weights_elsewhere() else self._inference.run
            for work in passes:
                with self.sharder.inference() if self.sharder else nullcontext():
                    result = with_retries(run, accumulator.model(0), *work.batches, work.key, scored)
                accumulator.add(work, result)
        accumulator.gather(self.mesh)
        return accumulator

    def micro_steps(self, infeed: Infeed) -> Iterator[list[MicroBatch]]:
        while step := list(itertools.islice(infeed, self.plan.replicas)):
            yield step

    def survey(self, batch: MicroBatch) -> list[LayerCost]:
        self.compiler.wait_for_infeed()  # Undoing the trial pass must not undo the data source's random draws.
        with self.sharder.inference() if self.sharder else nullcontext():
            return survey(self._program, self._objective, self.plan, batch, self.train_state.key(self._device))

    def _decide_on_compiling(self, planned: int | None) -> None:
        plan, state, compiler = self.plan, self.train_state, self.compiler
        if plan.compile == "auto":
            state.auto_compiled |= policy.repays(state.updates_to_repay, state.updates, planned)
            state.auto_traced |= policy.repays(state.updates_to_repay_tracing, state.updates, planned)
        inductor = state.auto_compiled if plan.compile == "auto" else plan.compile == "on"
        eager = plan.check_numerics or self._pages_weights
        compiler.enabled = (inductor or (plan.compile == "auto" and state.auto_traced)) and not eager
        compiler.inductor = inductor and not self._pages_weights and self._has_compiler

    @cached_property
    def _has_compiler(self) -> bool:
        if not (found := all(self.mesh.world.all_gather(can_compile_for(self._device)))):
            log.warning("Inductor is not used, since %s", why_no_inductor(self._device))
        return found

    def _next_decision(self, planned: int | None) -> float:
        """Return the update before which `_decide_on_compiling` must next be called, or 0 if it needs an estimate."""
        state = self.train_state
        if self.plan.compile != "auto" or state.auto_compiled or planned == 0:
            return math.inf
        if state.updates_to_repay is None or state.updates_to_repay_tracing is None:
            return 0
        if planned is not None:
            return math.inf
        return state.updates_to_repay if state.auto_traced else state.updates_to_repay_tracing

    @contextmanager
    def _counting_ops(self) -> Iterator[None]:
        """Count the operators of the update in the block, for the estimates of `compile="auto"`."""
        plan, state, mesh = self.plan, self.train_state, self.mesh
        with policy.OpCounter() as counter:
            yield
        passes = plan.accumulation * math.ceil(len(mesh.replicas) / plan.norm_group)
        break_even = mesh.world.from_rank_zero(partial(counter.break_even, passes))
        state.updates_to_repay_tracing, state.updates_to_repay = break_even

    def _gpu_option(self, option: str) -> bool:
        if (wanted := getattr(self.plan, option)) and self._device.type != "cuda":
            log.warning("%s has no effect on the device %s", option, self._device)
            return False
        return wanted

    def _split(self, batch: MicroBatch) -> None:
        splits = self.mesh.world.from_rank_zero(lambda: balanced_splits(self.survey(batch), self.plan.stage_count))
        log.info("the stages after the first start at %s", ", ".join(splits))
        self._step = ForwardBackward(self._program, self._objective, replace(self.plan, splits=splits))
        self._inference = InferenceRunner(self._step, self.compiler, self._device)
        self._needs_split, self._pipeline = False, self._make_pipeline()

    def _make_pipeline(self) -> PipelineRunner | None:
        if self.mesh.pipeline_group.size == 1:
            return None
        return PipelineRunner(self._step, self.mesh, self.compiler, self._device)
