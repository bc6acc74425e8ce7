"""Counts the samples of a micro-batch, whose tensors need not all have them along the first axis."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from treadle.engine.core import expand, pytree
from treadle.errors import DimensionError, InputError

ARRAYS = Tensor, np.ndarray


def count_samples(inputs: Any, target: Any = None, expected: int | None = None) -> int:
    """Return the length that the inputs and the target have in common. `expected`, the plan's, settles a tie.

    That is usually every tensor's first axis. It may also be the length of a list with an item for each sample, or the
    target's length if the inputs are flattened, as for `nn.EmbeddingBag` and graphs, or have time first.
    """
    if (
        isinstance(inputs, ARRAYS)
        and inputs.ndim
        and isinstance(target, ARRAYS)
        and target.shape[:1] == inputs.shape[:1]
    ):
        samples = inputs.shape[0]
    else:
        samples = _common_length(inputs, target, expected)
    if not samples:
        raise DimensionError("the inputs have no samples")
    return samples


@dataclass
class BatchAxis:
    """The axis of the inputs along which the samples lie. Unless the user states it, training data may show it."""

    index: int | None = None

    def count(self, inputs: Any, target: Any, micro_batch: int, *, training: bool) -> int:
        # The usual cases come first, and must be quick: a small model's whole update takes 60 microseconds.
        length = inputs.shape[:1] if isinstance(inputs, Tensor) and not self.index else ()
        agrees = self.index == 0 or (isinstance(target, Tensor) and target.shape[:1] == length)
        if length and agrees and 0 < length[0] <= micro_batch:
            return length[0]
        if self.index:
            return _first_with_axis(inputs, self.index).shape[self.index]
        samples = count_samples(inputs, target, micro_batch)
        if training and self.index is None and isinstance(inputs, Tensor) and inputs.ndim > 1:
            shape = inputs.shape
            if shape[0] != samples == shape[1] or (
                samples > micro_batch and _is_time_major(inputs, target, micro_batch)
            ):
                self.index, samples = 1, shape[1]
        return samples


def _is_time_major(inputs: Tensor, target: Any, micro_batch: int) -> bool:
    """Return whether a batch that is too long for the plan is a batch of sequences, of shape [time, samples, ...]."""
    is_sequence = inputs.ndim == (3 if inputs.is_floating_point() else 2) and micro_batch > 1
    return is_sequence and all(array.shape[1:2] == (micro_batch,) for array in _arrays((inputs, target)))


def _first_with_axis(inputs: Any, axis: int) -> Any:
    if (found := next((array for array in _arrays(inputs) if array.ndim > axis), None)) is None:
        raise DimensionError(f"batch_axis={axis}, but no input has that many axes")
    return found


def _common_length(inputs: Any, target: Any, expected: int | None) -> int:
    # A list at the top holds the model's arguments, never samples.
    of_inputs = _lengths(expand(tuple(inputs) if type(inputs) is list else inputs))
    if not of_inputs:
        raise InputError("the inputs hold no tensor or array with an axis of samples")
    # Among several, a length of 1 is more likely an axis to broadcast.
    ranked = sorted(of_inputs, key=lambda n: (n != expected, n == 1, -of_inputs[n]))
    of_target = Counter[int]() if target is inputs else _lengths(expand(target))
    if not of_target:
        return ranked[0]
    later_axes = (size for array in _arrays(inputs) for size in array.shape[1:2])
    shared = next((n for n in ranked if n in of_target), None)
    if shared is None and (expected is None or ranked[0] != expected):
        shared = next((n for n in later_axes if n in of_target), None)
    longest = max(of_target, key=of_target.__getitem__)
    return shared if shared is not None else ranked[0] if longest <= 1 else min(ranked[0], longest)


def _lengths(tree: Any) -> Counter[int]:
    """Count the votes for each length: one from each array's first axis, and one from each list of samples."""
    lengths = Counter[int]()
    for node in pytree.tree_leaves(tree, is_leaf=lambda node: type(node) is list):
        if type(node) is list:
            firsts = {array.shape[0] for array in _arrays(node)}
            # Items that are alike may be samples or several batches, as a DataLoader makes a list of each tuple.
            lengths.update([len(node), *firsts] if len(firsts) == 1 else [len(node)] if node else [])
        elif isinstance(node, ARRAYS) and node.ndim:
            lengths[node.shape[0]] += 1
    return lengths


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(expand(tree)) if isinstance(leaf, ARRAYS) and leaf.ndim]
