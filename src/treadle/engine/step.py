"""A pass: the micro-batches of one norm group go through the stages, the loss and the gradients.

The group's micro-batches go through the stages as one batch, which is what makes a batch norm span
them. The objective sees each replica's part alone. Nothing here has side effects, so these same
functions run directly and are traced for the compiler.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from treadle.engine import hardware
from treadle.engine.draws import Draws
from treadle.engine.frame import Frame, Message, Moments, Tensors
from treadle.engine.infeed import MicroBatch
from treadle.engine.numerics import Checks, check_state
from treadle.engine.objective import Objective
from treadle.engine.plan import Plan, check_device_mapping
from treadle.engine.program import Program
from treadle.engine.recompute import recomputed
from treadle.engine.rounding import NARROW
from treadle.engine.statistics import Statistics
from treadle.engine.watch import Watched
from treadle.errors import DimensionError, InputError


class Held(NamedTuple):
    """The program's tensors, as a pass is to see them."""

    weights: Tensors
    state: Tensors
    tallies: Tensors


@dataclass(frozen=True)
class Request:
    """What a training pass is to work out. It is no tuple, so that a compiled step compares it as one value."""

    trained: Sequence[str]
    wanted: Sequence[str]
    overflow_expected: bool
    """A dynamic loss scale is found by letting gradients overflow, so those are not checked."""


class Pass(NamedTuple):
    """What a training pass returns."""

    gradients: Tensors
    """Weights that the loss does not depend on are left out."""
    new_state: Tensors
    new_tallies: Tensors
    moments: dict[str, Moments]
    named: dict[str, list[Tensor]]
    """One tensor for each replica of the group."""
    messages: list[Message]


class Step:
    def __init__(self, program: Program, objective: Objective, plan: Plan) -> None:
        self._program = program
        self._objective = objective
        self._plan = plan
        self._dtypes = hardware.dtypes(plan.precision)
        self._stages = program.cut(plan.splits)
        check_device_mapping(plan.device_mapping, len(self._stages))
        if plan.recompute and len(self._stages) == 1:
            raise InputError("recompute=True needs splits: it keeps each stage's inputs and runs the stage again")

    def watched(self) -> list[Watched]:
        return [*self._program.layers(), *self._objective.watched()]

    def train(self, held: Held, group: Sequence[MicroBatch], key: Tensor, scale: Tensor, request: Request) -> Pass:
        """Differentiate `scale` times the sum of the replicas' losses. For a mean, each counts by its samples."""
        inner = [name for name in request.wanted if name != "output" and name not in self._objective.names]
        checks = Checks(backward=not request.overflow_expected) if self._plan.check_numerics else None
        frame = Frame(*held, True, Draws(key), inner, checks)
        sizes = [batch.samples for batch in group]
        with torch.enable_grad(), frame.active(), self._program.bind(frame):
            with self._drawing(frame):
                output = self._forward(_concatenate([batch.inputs for batch in group]), frame)
                outputs = _split(output, sizes, "the model's output")
                scored = [self._score(index, batch, outputs[index], frame) for index, batch in enumerate(group)]
            shares = sizes if self._plan.reduction == "mean" else [1] * len(sizes)
            total = sum(scores["loss"] * share for scores, share in zip(scored, shares, strict=True)) * scale
            frame.draws.closed = True
            with frame.draws if frame.draws.used else nullcontext():
                gradients = _gradients(total, {name: held.weights[name] for name in request.trained}, frame)
        if checks:
            self._check_state(frame)

        named = {name: [scores[name] for scores in scored] for name in scored[0] if name in request.wanted}
        named |= {name: _split(_recorded(frame, name), sizes, name) for name in inner}
        if "output" in request.wanted:
            named["output"] = [pytree.tree_leaves(part)[0] for part in outputs]
        messages = [part for message in frame.messages for part in _by_replica(message, sizes)]
        result = Pass(gradients, frame.new_state, frame.new_tallies, frame.moments, named, messages)
        return pytree.tree_map_only(Tensor, Tensor.detach, result)

    def infer(self, held: Held, batch: MicroBatch, key: Tensor, scored: bool) -> tuple[Any, Frame]:
        """Return the output or, if `scored`, its scores."""
        frame = Frame(*held, False, Draws(key), (), Checks(backward=False) if self._plan.check_numerics else None)
        with torch.no_grad(), frame.active(), self._program.bind(frame), self._drawing(frame):
            output = self._forward(batch.inputs, frame)
            return self._score(0, batch, output, frame) if scored else output, frame

    def _drawing(self, frame: Frame) -> AbstractContextManager[object]:
        return frame.draws if self._program.draws else nullcontext()

    def _forward(self, values: Any, frame: Frame) -> Any:
        compute, weights, data = self._dtypes
        mixed = compute != weights
        if frame.checks:
            frame.checks.after("the inputs", pytree.tree_leaves(values)[:1])
        # Autocast's cache of cast weights would outlive a trace.
        with torch.autocast(frame.draws.key.device.type, compute, cache_enabled=False) if mixed else nullcontext():
            for stage in self._stages[:-1]:
                again = self._plan.recompute and frame.training
                values = recomputed(stage, values, frame) if again else stage(values, frame)
            values = self._stages[-1](values, frame)  # Its backward pass comes next, so recomputing saves nothing.
        return pytree.tree_map_only(Tensor, lambda x: x.to(data) if x.is_floating_point() else x, values)

    def _check_state(self, frame: Frame) -> None:
        statistics = Statistics(frame.state, self._program.pooled_norms)
        statistics.add_group(frame.new_state, frame.moments)
        statistics.end_step()
        check_state(frame.state, statistics.final())

    def _score(self, replica: int, batch: MicroBatch, output: Any, frame: Frame) -> Tensors:
        frame.replica = replica
        scores = self._objective.score(batch, output, frame)
        if frame.checks:
            frame.checks.after("the loss", scores["loss"])
        return scores


def _gradients(loss: Tensor, weights: Tensors, frame: Frame) -> Tensors:
    """Return the weights' gradients, and leave those of the frame's probes among its named tensors."""
    sources = [*weights.values(), *frame.probes.values()]
    found = torch.autograd.grad(loss, sources, allow_unused=True) if sources else ()
    for (name, probe), gradient in zip(frame.probes.items(), found[len(weights) :], strict=True):
        frame.named[name] = torch.zeros_like(probe) if gradient is None else gradient
    return {
        name: _laid_out_like(weight, gradient.float() if gradient.dtype in NARROW else gradient)
        for (name, weight), gradient in zip(weights.items(), found, strict=False)
        if gradient is not None
    }


def _recorded(frame: Frame, name: str) -> Tensor:
    if name not in frame.named:
        raise ValueError(f"the outfeed asks for {name!r}, which the model did not compute")
    return frame.named[name]


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers walk a weight and its gradient in memory order, so the two must agree."""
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
    """Give each replica its samples. A scalar, such as an auxiliary loss, goes to all of them.

    So does any tensor without an axis of samples, unless there is a `what` to name in an error.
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
