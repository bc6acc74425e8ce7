"""A pass: forward, loss and backward for the micro-batches of one norm group.

The group's micro-batches are concatenated into one batch, so any batch norm takes its statistics over all of them.
The loss is computed for each replica's slice separately. Nothing here has side effects, so the same functions can
run eagerly or be traced for compilation.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.core import (
    HALF_DTYPES,
    Frame,
    Guarded,
    KeyedRNG,
    Message,
    MicroBatch,
    Moments,
    NumericsChecks,
    Objective,
    Program,
    Tensors,
    check_state,
    pytree,
)
from treadle.engine.distributed import SyncBatchNormMode, SyncGroup
from treadle.engine.plan import Plan, check_device_mapping
from treadle.engine.step.recompute import recomputed
from treadle.engine.step.running_stats import RunningStats
from treadle.errors import DimensionError, InputError

Named = dict[str, list[Any]]
"""Outfeed tensors by name, each a list with one value for each replica of a norm group."""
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


class ForwardBackward:
    """`train` and `infer` run a whole pass. `pipelining` calls the other methods to run only some of the stages."""

    def __init__(self, program: Program, objective: Objective, plan: Plan) -> None:
        self.program = program
        self.objective = objective
        self.plan = plan
        self._dtypes = hardware.dtypes(plan.precision)
        self.stages = program.make_stages(plan.splits)
        check_device_mapping(plan.device_mapping, len(self.stages))
        if plan.recompute and len(self.stages) == 1:
            raise InputError("recompute=True needs splits: it keeps each stage's inputs and runs the stage again")

    def model(self) -> ModelTensors:
        return ModelTensors(self.program.weights(), self.program.state(), self.program.metric_state())

    def guarded(self) -> list[Guarded]:
        return [*self.program.guarded(), *self.objective.guarded()]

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
    ) -> PassResult:
        """Run a training pass on `scale` times the sum of the replicas' losses, weighted by sample count for "mean".

        The arguments that change least often come first, for `GraphCache.bind`.
        """
        frame = self.frame(ModelTensors(weights, state, metric_state), key, spec)
        if sync_group is not None:
            frame.rng.part = sync_group.sample_offset, sum(batch.samples for batch in group)
        with self.pass_context(frame):
            with self.rng_context(frame):
                output = self.forward(self.inputs(group), frame, range(len(self.stages)), sync_group=sync_group)
                loss, named = self.score(group, output, frame, spec)
            gradients, _ = self.backward([loss * scale], None, frame, spec)
        return self.result(frame, group, named, gradients)

    def infer(self, model: ModelTensors, batch: MicroBatch, key: Tensor, scored: bool) -> PassResult:
        frame = self.frame(model, key, None)
        with self.pass_context(frame), self.rng_context(frame):
            output = self.forward(batch.inputs, frame, range(len(self.stages)))
            return self.inferred(batch, output, frame, scored=scored)

    def frame(self, model: ModelTensors, key: Tensor, spec: PassSpec | None) -> Frame:
        """Return a new frame: for training with a `spec`, and for inference without."""
        wanted = spec.wanted if spec else ()
        inner = [name for name in wanted if name != "output" and name not in self.objective.names]
        backward = spec is not None and not spec.overflow_expected
        checks = NumericsChecks(backward=backward) if self.plan.check_numerics else None
        return Frame(*model, training=bool(spec), rng=KeyedRNG(key), requested=inner, checks=checks)

    @contextmanager
    def pass_context(self, frame: Frame) -> Iterator[None]:
        with torch.set_grad_enabled(frame.training), frame.active(), self.program.bind(frame):
            yield

    def rng_context(self, frame: Frame) -> AbstractContextManager[object]:
        return frame.rng if self.program.uses_rng else nullcontext()

    def inputs(self, group: Sequence[MicroBatch]) -> Any:
        return _concatenate([batch.inputs for batch in group])

    def cloned_inputs(self, group: Sequence[MicroBatch]) -> Any:
        """Return a copy of the inputs for a pass that may be rerun, since the first layer may change them in place."""
        return pytree.tree_map_only(Tensor, Tensor.clone, self.inputs(group))

    def forward(
        self, values: Any, frame: Frame, stages: range, *, recompute: bool = True, sync_group: SyncGroup | None = None
    ) -> Any:
        compute, weights, data = self._dtypes
        mixed, last, sync_mode = compute != weights, len(self.stages) - 1, sync_group and SyncBatchNormMode(sync_group)
        if frame.checks and 0 in stages:
            frame.checks.after("the inputs", pytree.tree_leaves(values)[:1])
        # Turn off autocast's cache of cast weights, because its entries would outlive a trace.
        with torch.autocast(frame.rng.key.device.type, compute, cache_enabled=False) if mixed else nullcontext():
            for index in stages:
                stage = partial(sync_mode.run, self.stages[index]) if sync_mode else self.stages[index]
                # The last stage's backward pass comes next, so recomputing that saves nothing.
                checkpointed = recompute and self.plan.recompute and frame.training and index < last
                values = recomputed(stage, values, frame) if checkpointed else stage(values, frame)
        if last not in stages:
            return values
        return pytree.tree_map_only(Tensor, lambda x: x.to(data) if x.is_floating_point() else x, values)

    def score(self, group: Sequence[MicroBatch], output: Any, frame: Frame, spec: PassSpec) -> tuple[Any, Named]:
        """Return the group's loss, and the scores and output that `spec` requests."""
        sizes = [batch.samples for batch in group]
        outputs = _split(output, sizes, "the model's output")
        scored = [self._score(index, batch, outputs[index], frame) for index, batch in enumerate(group)]
        named = {name: [scores[name] for scores in scored] for name in scored[0] if name in spec.wanted}
        if "output" in spec.wanted:
            named["output"] = [pytree.tree_leaves(part)[0] for part in outputs]
        factors = sizes if self.plan.reduction == "mean" else [1] * len(sizes)
        return sum(scores["loss"] * share for scores, share in zip(scored, factors, strict=True)), named

    def backward(
        self,
        outputs: Sequence[Tensor],
        grad_outputs: Sequence[Tensor] | None,
        frame: Frame,
        spec: PassSpec,
        received: Sequence[Tensor] = (),
    ) -> tuple[Tensors, list[Tensor | None]]:
        """Return the gradients of the weights and of `received`. Those of `frame.retained` go to `frame.named`."""
        weights = {name: frame.weights[name] for name in spec.trained}
        sources = [*weights.values(), *frame.retained.values(), *(x for x in received if x.requires_grad)]
        if grad_outputs is not None:
            grad_outputs = [g for x, g in zip(outputs, grad_outputs, strict=True) if x.requires_grad]
            outputs = [x for x in outputs if x.requires_grad]
        frame.rng.closed = True
        with frame.rng if frame.rng.used else nullcontext():
            flat = torch.autograd.grad(outputs, sources, grad_outputs, allow_unused=True) if sources and outputs else ()
        grads = iter(flat)
        gradients = {
            name: _with_strides_of(weight, gradient.float() if gradient.dtype in HALF_DTYPES else gradient)
            for name, weight in weights.items()
            if (gradient := next(grads, None)) is not None
        }
        for name, tensor in frame.retained.items():
            frame.named[name] = torch.zeros_like(tensor) if (gradient := next(grads, None)) is None else gradient
        return gradients, [next(grads, None) if x.requires_grad else None for x in received]

    def named(self, frame: Frame, group: Sequence[MicroBatch], names: Iterable[str]) -> Named:
        sizes = [batch.samples for batch in group]
        return {name: _split(frame.named[name], sizes, name) for name in names if name in frame.named}

    def result(self, frame: Frame, group: Sequence[MicroBatch], named: Named, gradients: Tensors) -> PassResult:
        if frame.checks:
            self._check_state(frame)
        sizes = [batch.samples for batch in group]
        messages = [part for message in frame.messages for part in _by_replica(message, sizes)]
        named = named | self.named(frame, group, frame.requested)
        result = PassResult(gradients, frame.new_state, frame.new_metric_state, frame.moments, named, messages)
        return pytree.tree_map_only(Tensor, Tensor.detach, result)

    def inferred(self, batch: MicroBatch, output: Any, frame: Frame, *, scored: bool) -> PassResult:
        result = self._score(0, batch, output, frame) if scored else output
        return PassResult({}, {}, frame.new_metric_state, {}, {INFERRED: [(batch.samples, result)]}, frame.messages)

    def _check_state(self, frame: Frame) -> None:
        statistics = RunningStats(frame.state, self.program.pooled_norms)
        statistics.add_group(frame.new_state, frame.moments)
        statistics.end_step()
        check_state(frame.state, statistics.final())

    def _score(self, replica: int, batch: MicroBatch, output: Any, frame: Frame) -> Tensors:
        frame.replica = replica
        scores = self.objective.score(batch, output, frame)
        if frame.checks:
            frame.checks.after("the loss", scores["loss"])
        return scores


def _with_strides_of(weight: Tensor, gradient: Tensor) -> Tensor:
    """Return `gradient` with its weight's strides, because fused optimizers walk both in memory order."""
    if gradient.is_sparse or gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient)


def _concatenate(inputs: Sequence[Any]) -> Any:
    def join(*leaves: Any) -> Any:
        if not all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
            if any(leaf != leaves[0] for leaf in leaves):
                raise DimensionError("an input without an axis of samples differs within a norm group")
            return leaves[0]
        if len(shapes := {tuple(leaf.shape[1:]) for leaf in leaves}) > 1:
            raise DimensionError(f"the samples of a norm group need one shape; found {sorted(shapes)}")
        return torch.cat(leaves)

    return inputs[0] if len(inputs) == 1 else pytree.tree_map(join, *inputs)


def _split(values: Any, sizes: Sequence[int], what: str | None) -> list[Any]:
    """Split a pytree along the first axis into one part for each replica. Each part gets every scalar.

    A tensor whose length is not `sum(sizes)` raises an error that names `what`, or goes to each part if `what` is None.
    """
    if len(sizes) == 1:
        return [values]

    def parts(leaf: Any) -> Sequence[Any]:
        if isinstance(leaf, Tensor) and leaf.ndim:
            if len(leaf) == sum(sizes):
                return leaf.split(list(sizes))
            if what is not None:
                raise DimensionError(
                    f"{what} has shape {tuple(leaf.shape)} for {sum(sizes)} samples; "
                    "norm groups need the samples along its first axis"
                )
        return [leaf] * len(sizes)

    leaves, structure = pytree.tree_flatten(values)
    return [structure.unflatten(replica) for replica in zip(*map(parts, leaves), strict=True)]


def _by_replica(message: Message, sizes: Sequence[int]) -> list[Message]:
    if message.replica is not None:
        return [message]
    return [Message(message.sink, replica, part) for replica, part in enumerate(_split(message.content, sizes, None))]
