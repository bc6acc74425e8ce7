"""A pass: the micro-batches of one norm group go through the program, the loss and the gradients.

The group's micro-batches go through the stages as one batch, which is what makes a batch norm span
them. The loss and the metrics see each replica's part alone. Nothing here has side effects, so these
same functions run directly and are traced for the compiler.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from treadle.engine.draws import Draws
from treadle.engine.hardware import Dtypes
from treadle.engine.infeed import MicroBatch
from treadle.engine.program import Frame, Moments, Program, Tensors
from treadle.engine.watch import Watched
from treadle.errors import DimensionError

Score = Callable[[Any, Any], Tensor]
"""A loss or metric: takes (output, target), and returns the mean over the samples or a value for each."""


class Pass(NamedTuple):
    """What a training pass returns."""

    gradients: Tensors
    """Weights that the loss does not depend on are left out."""
    new_state: Tensors
    moments: dict[str, Moments]
    named: dict[str, list[Tensor]]
    """One tensor for each replica of the group."""


@dataclass(frozen=True)
class Step:
    program: Program
    scores: Mapping[str, Score]
    """The loss, under "loss", and the metrics."""
    dtypes: Dtypes

    def watched(self) -> list[Watched]:
        return [*self.program.layers(), Watched("", dict(self.scores))]

    def train(
        self,
        weights: Tensors,
        state: Tensors,
        group: Sequence[MicroBatch],
        key: Tensor,
        scale: Tensor,
        trained: Sequence[str],
        wanted: Sequence[str],
    ) -> Pass:
        """Differentiate `scale` times the sum of the samples' losses with respect to the `trained` weights."""
        frame = Frame(weights, state, True, key, [name for name in wanted if self._is_inner(name)])
        sizes = [batch.samples for batch in group]
        draws = Draws(key)
        with torch.enable_grad(), self.program.bind(frame):
            with draws:
                output = self._forward(_concatenate([batch.inputs for batch in group]), frame)
                outputs = _split(output, sizes, "the model's output")
                scored = [
                    self._score(part, batch.target, frame, ["loss", *wanted])
                    for part, batch in zip(outputs, group, strict=True)
                ]
            total = sum(scores["loss"] * size for scores, size in zip(scored, sizes, strict=True)) * scale
            draws.closed = True
            with draws if draws.count else nullcontext():
                gradients = torch.autograd.grad(total, [weights[name] for name in trained], allow_unused=True)

        named = {name: [scores[name] for scores in scored] for name in scored[0]}
        named |= {name: _split(_recorded(frame, name), sizes, name) for name in frame.wanted}
        if "output" in wanted:
            named["output"] = [pytree.tree_leaves(part)[0] for part in outputs]
        found = {
            name: _laid_out_like(weights[name], gradient)
            for name, gradient in zip(trained, gradients, strict=True)
            if gradient is not None
        }
        return pytree.tree_map_only(Tensor, Tensor.detach, Pass(found, frame.new_state, frame.moments, named))

    def evaluate(self, weights: Tensors, state: Tensors, batch: MicroBatch, key: Tensor) -> Tensors:
        """Return the mean of each score over the batch."""
        frame = Frame(weights, state, False, key, ())
        with torch.no_grad(), self.program.bind(frame), Draws(key):
            return self._score(self._forward(batch.inputs, frame), batch.target, frame, list(self.scores))

    def predict(self, weights: Tensors, state: Tensors, batch: MicroBatch, key: Tensor) -> Any:
        frame = Frame(weights, state, False, key, ())
        with torch.no_grad(), self.program.bind(frame), Draws(key):
            return self._forward(batch.inputs, frame)

    def _forward(self, values: Any, frame: Frame) -> Any:
        compute, weights = self.dtypes
        mixed = compute != weights
        # Autocast's cache of cast weights would outlive a trace.
        with torch.autocast(frame.key.device.type, compute, cache_enabled=False) if mixed else nullcontext():
            for stage in self.program.stages:
                values = stage(values, frame)
        return pytree.tree_map_only(Tensor, lambda x: x.to(weights) if x.is_floating_point() else x, values)

    def _score(self, output: Any, target: Any, frame: Frame, names: Sequence[str]) -> Tensors:
        scores = {
            name: score(output, target).to(self.dtypes.weights).mean()
            for name, score in self.scores.items()
            if name in names
        }
        scores["loss"] = sum(frame.penalties, scores["loss"])
        return scores

    def _is_inner(self, name: str) -> bool:
        return name != "output" and name not in self.scores


def _recorded(frame: Frame, name: str) -> Tensor:
    if name not in frame.named:
        raise ValueError(f"the outfeed asks for {name!r}, which the model did not compute")
    return frame.named[name]


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers walk a weight and its gradient in memory order, so the two must agree."""
    if gradient.is_sparse or gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)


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


def _split(values: Any, sizes: Sequence[int], what: str) -> list[Any]:
    """Give each replica its samples. A scalar, such as an auxiliary loss, goes to all of them."""
    if len(sizes) == 1:
        return [values]

    def parts(leaf: Any) -> Sequence[Any]:
        if not (isinstance(leaf, Tensor) and leaf.ndim):
            return [leaf] * len(sizes)
        if len(leaf) != sum(sizes):
            raise DimensionError(
                f"{what} has shape {tuple(leaf.shape)} for {sum(sizes)} samples; "
                "norm groups need the samples along its first axis"
            )
        return leaf.split(list(sizes))

    leaves, structure = pytree.tree_flatten(values)
    return [structure.unflatten(replica) for replica in zip(*map(parts, leaves), strict=True)]
