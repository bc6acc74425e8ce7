"""Chooses between a graph for fixed shapes and one with symbolic sizes, for micro-batches whose lengths vary.

Data gets at most one of each. If the first micro-batches differ already, it gets only the symbolic one.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from treadle.engine.compile.tracing import tensors_in
from treadle.engine.core import MicroBatch

Shapes = list[list[int]]
"""The shape of each tensor of a micro-batch."""


class SeenShapes(TypedDict):
    """What is known about micro-batches of one structure. A checkpoint stores it, since the kernels depend on it."""

    fixed: Shapes | None
    """The shapes that have a graph of their own."""
    example: Shapes | None
    """The shapes that the symbolic graph is traced with, once any have differed."""
    varying: list[list[int]]
    """For each tensor, the axes that were seen to differ."""


class Example(NamedTuple):
    """Stands in for one of a micro-batch's tensors in a symbolic trace."""

    tensor: Tensor
    varying: list[int]

    @property
    def symbolic(self) -> list[int]:
        """The axes that may vary later, too. The trace fixes those that the model needs fixed, such as features."""
        return [axis for axis in range(self.tensor.ndim) if axis or axis in self.varying]


def examples_for(
    batches: Sequence[MicroBatch], known: dict[str, SeenShapes], read_ahead: Callable[[], Iterable[MicroBatch]]
) -> dict[int, Example]:
    """Return a stand-in for each tensor of `batches` by its `id`, or {} if they take the graph for fixed shapes."""
    examples: dict[int, Example] = {}
    shapes = [_shapes(batch) for batch in batches]
    for batch, own in zip(batches, shapes, strict=True):
        structure = _structure(batch)
        if structure not in known:
            known[structure] = {"fixed": own, "example": None, "varying": []}
            ahead = [_shapes(other) for other in (*batches, *read_ahead()) if _structure(other) == structure]
            if any(other != own for other in ahead):
                known[structure] = _with_symbols(None, [own, *ahead])
        elif known[structure]["example"] is None and (fixed := known[structure]["fixed"]) and own != fixed:
            known[structure] = _with_symbols(fixed, [fixed, own])
    seen = [known[_structure(batch)] for batch in batches]
    if all(entry["fixed"] == own for entry, own in zip(seen, shapes, strict=True)):
        return examples
    for batch, entry in zip(batches, seen, strict=True):
        for tensor, shape, varying in zip(_tensors(batch), entry["example"] or (), entry["varying"], strict=False):
            examples[id(tensor)] = Example(_empty(tensor, shape), varying)
    return examples


def _with_symbols(fixed: Shapes | None, seen: Sequence[Shapes]) -> SeenShapes:
    # torch never makes a size of 0 or 1 symbolic, so trace with the first shapes that have the fewest of those.
    example = min(seen, key=lambda shapes: sum(size < 2 for shape in shapes for size in shape))
    by_tensor = zip(*seen, strict=True)
    varying = [[n for n, sizes in enumerate(zip(*each, strict=True)) if len(set(sizes)) > 1] for each in by_tensor]
    return {"fixed": fixed, "example": example, "varying": varying}


def _tensors(batch: MicroBatch) -> list[Tensor]:
    return tensors_in((batch.inputs, batch.target))


def _shapes(batch: MicroBatch) -> Shapes:
    return [list(tensor.shape) for tensor in _tensors(batch)]


def _structure(batch: MicroBatch) -> str:
    return f"{batch.samples} {[tensor.ndim for tensor in _tensors(batch)]}"


def _empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    order = range(like.ndim) if like.is_contiguous() else like.dim_order()
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=like.device)
