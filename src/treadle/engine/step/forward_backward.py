"""A pass: forward, loss and backward for the micro-batches of one norm group.

The group's micro-batches are concatenated into one batch, so any batch norm takes its statistics over all of them.
The loss is computed for each replica's slice separately. Nothing here has side effects, so the same functions can
run eagerly or be traced for compilation.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.core import (
    HALF_DTYPES,
    Frame,
    KeyedRNG,
    MarkedStages,
    Message,
    MicroBatch,
    Moments,
    NumericsChecks,
    Objective,
    Program,
    Tensors,
    check_state,
    expand,
    keyed_rng_state,
    map_tensors,
    pytree,
    tensors_in,
    version,
)
from treadle.engine.distributed import SyncBatchNormMode, SyncGroup
from treadle.engine.means import Densities, MeanInterceptor, Report
from treadle.engine.plan import Plan, check_device_mapping
from treadle.engine.step.gradients import differentiate
from treadle.engine.step.norm_groups import concatenate, split
from treadle.engine.step.recompute import Recomputation
from treadle.engine.step.running_stats import RunningStats
from treadle.engine.step.torch_internals import disable_dispatch_modes, disable_torch_function
from treadle.errors import InputError

Named = dict[str, list[Any]]
"""Outfeed tensors by name, each a list with one value for each replica of a norm group."""
GradientSink = Callable[[str, Tensor], None]
"""Takes a weight's name and gradient during the backward pass. If it is called again for a weight, the parts add."""
INFERRED = "inferred"
"""The key under which `PassResult.named` holds an inference result: (sample count, the output or its scores)."""


class ModelTensors(NamedTuple):
    """The program's tensors at the start of a pass."""

    weights: Tensors
    state: Tensors
    metric_state: Tensors


@dataclass(frozen=True)
class PassSpec:
    """Which weights to differentiate, and which tensors to feed out. A dataclass, so that it is one pytree leaf."""

    trained: Sequence[str]
    wanted: Sequence[str]
    overflow_expected: bool
    """True with a dynamic loss scale, which overflows gradients on purpose, so `check_numerics` must ignore them."""


class PassResult(NamedTuple):
    gradients: Tensors
    """Weights that the loss does not depend on are left out."""
    new_state: Tensors
    new_metric_state: Tensors
    moments: dict[str, Moments]
    named: Named
    messages: list[Message]
    counts: Sequence[Report] = ()


class ForwardBackward:
    """`train` and `infer` run a whole pass. `pipelining` calls the other methods to run only some of the stages."""

    def __init__(self, program: Program, objective: Objective, plan: Plan) -> None:
        self.program = program
        self.objective = objective
        self.plan = plan
        self._dtypes = hardware.dtypes(plan.precision)
        self.densities = Densities()
        self.stages = program.make_stages(plan.splits)
        self.marked = self.stages[0] if isinstance(self.stages[0], MarkedStages) else None
        self._recomputation = Recomputation() if plan.recompute else None
        check_device_mapping(plan.device_mapping, len(self.stages))
        if plan.recompute and len(self.stages) == 1:
            raise InputError("recompute=True needs splits: it keeps each stage's inputs and runs the stage again")

    @property
    def needs_densities(self) -> bool:
        """Whether an update averages several micro-batches, whose losses may divide by counts of their own."""
        return self.objective.whole_batch_means and self.plan.averages_micro_batches

    def model(self) -> ModelTensors:
        return ModelTensors(self.program.weights(), self.program.state(), self.program.metric_state())

    def train(
        self,
        spec: PassSpec,
        sync_group: SyncGroup | None,
        weights: Tensors,
        state: Tensors,
        metric_state: Tensors,
        group: Sequence[MicroBatch],
        key: Tensor,
        scale: Tensor,
        sink: GradientSink | None = None,
    ) -> PassResult:
        """Run a training pass on `scale` times the sum of the replicas' losses, weighted by sample count for "mean".

        The arguments that change least often come first, for `GraphCache.bind`. The result lacks the gradients that
        went to `sink`, which only an eager pass can have.
        """
        if group[0].densities is not None:
            group = [cloned(batch) for batch in group]  # The update may be run again, and a layer may work in place.
        frame = self.frame(ModelTensors(weights, state, metric_state), key, spec, group)
        if sync_group is not None:
            frame.rng.part = sync_group.sample_offset, sum(batch.samples for batch in group)
        with self.pass_context(frame):
            with self.rng_context(frame):
                output = self.forward(self.inputs(group), frame, range(len(self.stages)), sync_group=sync_group)
                loss, named = self.score(group, output, frame, spec)
            gradients, _ = self.backward([loss * scale], None, frame, spec, sink=sink)
        return self.result(frame, group, named, gradients)

    def infer(
        self, model: ModelTensors, batch: MicroBatch, key: Tensor, scored: bool, known: Sequence[Any] = ()
    ) -> PassResult:
        """Run an inference pass. `known` is the result of `output`, if the model has run already."""
        frame = self.frame(model, key, None, [batch] if scored else ())
        with self.pass_context(frame), self.rng_context(frame):
            output = known[0] if known else self.forward(batch.inputs, frame, range(len(self.stages)))
            if known and frame.means:
                frame.means.add_output(*known)
            return self.inferred(batch, output, frame, scored=scored)

    def output(self, model: ModelTensors, group: Sequence[MicroBatch], key: Tensor, scored: bool) -> Sequence[Any]:
        """Run only the model, for `infer`. Raise if that would need more from the forward pass than this returns."""
        frame = self.frame(model, key, None, group if scored else ())
        with self.pass_context(frame), self.rng_context(frame):
            before = self._buffer_versions()
            output = self.forward(group[0].inputs, frame, range(len(self.stages)))
            changed_buffers = self._buffer_versions() != before
        description = frame.means.describe(output) if frame.means else []
        affects_scores = (
            description is None or changed_buffers or frame.penalties or frame.layer_losses or frame.rng.used
        )
        if frame.messages or frame.new_metric_state or (scored and affects_scores):
            raise RuntimeError("the model has side outputs, such as a loss of its own")
        return output, description

    def frame(
        self, model: ModelTensors, key: Tensor, spec: PassSpec | None, scored: Sequence[MicroBatch] = ()
    ) -> Frame:
        """Return a new frame: for training with a `spec`, and for inference without. `scored` is the pass's data."""
        wanted = spec.wanted if spec else ()
        inner = [name for name in wanted if name not in ("output", "samples") and name not in self.objective.names]
        backward = spec is not None and not spec.overflow_expected
        checks = NumericsChecks(backward=backward) if self.plan.check_numerics else None
        frame = Frame(*model, training=bool(spec), rng=KeyedRNG(key), requested=inner, checks=checks)
        if scored and scored[0].densities is not None:
            frame.means = MeanInterceptor(scored, model.state, self.densities.lookup)
        elif scored and spec is None and self.objective.pooled_scores:
            frame.means = MeanInterceptor(scored, {})
        return frame

    @contextmanager
    def pass_context(self, frame: Frame) -> Iterator[None]:
        with (
            torch.set_grad_enabled(frame.training),
            frame.active(),
            keyed_rng_state() if self.program.uses_rng else nullcontext(),
            frame.means or nullcontext(),
            self.program.bind(frame),
        ):
            yield

    @contextmanager
    def rng_context(self, frame: Frame) -> Iterator[None]:
        """Enter the dispatch modes for the forward pass and the loss."""
        with (
            self._recomputation.around_pass() if self._recomputation and frame.training else nullcontext(),
            frame.rng if self.program.uses_rng else nullcontext(),
        ):
            yield

    def inputs(self, group: Sequence[MicroBatch]) -> Any:
        return concatenate(group)

    def cloned_inputs(self, group: Sequence[MicroBatch]) -> Any:
        """Return a copy of the inputs for a pass that may be rerun, since the first layer may change them in place."""
        return map_tensors(Tensor.clone, self.inputs(group))

    def forward(self, values: Any, frame: Frame, stages: range, *, sync_group: SyncGroup | None = None) -> Any:
        """Run some of the stages. `MarkedStages` all run, and `pipelining` skips the other stages' operators."""
        compute, weights, data = self._dtypes
        mixed, last, sync_mode = compute != weights, len(self.stages) - 1, sync_group and SyncBatchNormMode(sync_group)
        if frame.means:
            frame.means.stage = stages.start
        if frame.checks and (0 in stages or self.marked):
            frame.checks.after("the inputs", pytree.tree_leaves(values)[:1])
        with ExitStack() as stack:
            if mixed:  # Turn off autocast's cache of cast weights, because its entries would outlive a trace.
                stack.enter_context(torch.autocast(frame.rng.key.device.type, compute, cache_enabled=False))
            start = None
            if self._recomputation and frame.training:
                # The last stage's backward pass comes next, so recomputing that saves nothing.
                start = stack.enter_context(self._recomputation.around_stages(set(stages) - {last}))
                if self.marked:
                    stack.enter_context(self.marked.marking(lambda index, _: start(index)))
            for index in [0] if self.marked else stages:
                if start:
                    start(index)
                stage = partial(sync_mode.run, self.stages[index]) if sync_mode else self.stages[index]
                values = stage(values, frame)
        if last not in stages:
            return values
        return map_tensors(lambda x: x.to(data) if x.is_floating_point() else x, values)

    def score(self, group: Sequence[MicroBatch], output: Any, frame: Frame, spec: PassSpec) -> tuple[Any, Named]:
        """Return the group's loss, and the scores and output that `spec` requests."""
        sizes = [batch.samples for batch in group]
        outputs = split(output, sizes, "the model's output", frame.weights.values())
        scored = [self._score(index, batch, outputs[index], frame) for index, batch in enumerate(group)]
        # A loss that returns a dict has further scores, which are fed out along with "loss".
        names = [name for name in scored[0] if (name if name in self.objective.names else "loss") in spec.wanted]
        named = {name: [scores[name] for scores in scored if name in scores] for name in names}
        if "samples" in spec.wanted:
            named["samples"] = [frame.rng.key.new_full((), size) for size in sizes]
        if "output" in spec.wanted:
            named["output"] = [_first_output(part) for part in outputs]
        return sum(scores["loss"] * n for scores, n in zip(scored, self.loss_weights(group), strict=True)), named

    def loss_weights(self, group: Sequence[MicroBatch]) -> list[int]:
        return [batch.samples if self.plan.reduction == "mean" else 1 for batch in group]

    def backward(
        self,
        outputs: Sequence[Tensor],
        grad_outputs: Sequence[Tensor] | None,
        frame: Frame,
        spec: PassSpec,
        received: Sequence[Tensor] = (),
        sink: GradientSink | None = None,
    ) -> tuple[Tensors, list[Tensor | None]]:
        """Return the gradients of the weights and of `received`. Those of `frame.retained` go to `frame.named`."""
        weights = {name: frame.weights[name] for name in spec.trained}
        sources = [*weights.values(), *frame.retained.values(), *(x for x in received if x.requires_grad)]
        if grad_outputs is not None:
            grad_outputs = [g for x, g in zip(outputs, grad_outputs, strict=True) if x.requires_grad]
            outputs = [x for x in outputs if x.requires_grad]
        retained = set(map(id, frame.retained.values()))
        sinks = {
            index: partial(_send, sink, name)
            for index, (name, weight) in enumerate(weights.items())
            if sink and id(weight) not in retained
        }
        with frame.rng if frame.rng.used else nullcontext():
            every = frame.weights.values()
            flat = differentiate(outputs, grad_outputs, sources, every, sinks) if sources and outputs else ()
        grads = iter(flat)
        gradients = {
            name: with_strides_of(weight, gradient.float() if gradient.dtype in HALF_DTYPES else gradient).detach()
            for name, weight in weights.items()
            if (gradient := next(grads, None)) is not None
        }
        for name, tensor in frame.retained.items():
            frame.named[name] = torch.zeros_like(tensor) if (gradient := next(grads, None)) is None else gradient
        return gradients, [next(grads, None) if x.requires_grad else None for x in received]

    def named(self, frame: Frame, group: Sequence[MicroBatch], names: Iterable[str]) -> Named:
        sizes = [batch.samples for batch in group]
        return {name: split(frame.named[name], sizes, name) for name in names if name in frame.named}

    def result(self, frame: Frame, group: Sequence[MicroBatch], named: Named, gradients: Tensors) -> PassResult:
        if frame.checks:
            self._check_state(frame)
        sizes = [batch.samples for batch in group]
        messages = [part for message in frame.messages for part in _by_replica(message, sizes)]
        named = named | self.named(frame, group, frame.requested)
        parts = frame.new_state, frame.new_metric_state, frame.moments, named, messages, self.counts(frame)
        return PassResult(gradients, *map(_detached, parts))

    def inferred(self, batch: MicroBatch, output: Any, frame: Frame, *, scored: bool) -> PassResult:
        result: Any = self._score(0, batch, output, frame) if scored else output
        if scored and (pooled := self.objective.pooled_scores):
            result = pooled.keep(result, frame.means.end_scoring(result), frame.means)
        named = {INFERRED: [(batch.samples, result)]}
        return PassResult({}, {}, frame.new_metric_state, {}, named, frame.messages, self.counts(frame))

    def counts(self, frame: Frame) -> Sequence[Report]:
        return frame.means.reports(frame.new_state) if frame.means and not self.objective.pooled_scores else ()

    def _buffer_versions(self) -> list[tuple[int, int]]:
        return [(id(tensor), version(tensor)) for tensor in self.program.state().values()]

    def _check_state(self, frame: Frame) -> None:
        statistics = RunningStats(frame.state, self.program.pooled_norms)
        statistics.add_group(frame.new_state, frame.moments)
        statistics.end_step()
        check_state(frame.state, statistics.final())

    def _score(self, replica: int, batch: MicroBatch, output: Any, frame: Frame) -> Tensors:
        frame.replica = replica
        if frame.means:
            frame.means.begin_scoring(replica)
        scores = self.objective.score(batch, output, frame)
        if batch.densities is not None and frame.means:
            frame.means.end_scoring({"loss": scores["loss"]})
        if frame.checks:
            frame.checks.after("the loss", scores["loss"])
        return scores


def _send(sink: GradientSink, name: str, gradient: Tensor) -> None:
    with disable_dispatch_modes(), disable_torch_function():
        sink(name, (gradient.float() if gradient.dtype in HALF_DTYPES else gradient).detach())


def with_strides_of(weight: Tensor, gradient: Tensor) -> Tensor:
    """Return `gradient` with its weight's strides, because fused optimizers walk both in memory order."""
    if gradient.is_sparse or gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient)


def _detached(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.detach, tree) if tree else tree


def cloned(batch: MicroBatch) -> MicroBatch:
    inputs, target = map_tensors(Tensor.clone, (batch.inputs, batch.target))
    return batch._replace(inputs=inputs, target=target)


def _first_output(output: Any) -> Tensor:
    """Return the first tensor of an output, but not a scalar such as the model's own loss, if there is another."""
    tensors = tensors_in(expand(output))
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])


def _by_replica(message: Message, sizes: Sequence[int]) -> list[Message]:
    if message.replica is not None:
        return [message]
    return [Message(message.sink, replica, part) for replica, part in enumerate(split(message.content, sizes, None))]
