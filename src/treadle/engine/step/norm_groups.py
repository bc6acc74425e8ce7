"""Joins the micro-batches of a norm group into one batch, and splits the results among the replicas again."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core import MicroBatch, active_frame, collapse, expand, is_per_sample_list, pytree
from treadle.errors import DimensionError


def concatenate(group: Sequence[MicroBatch]) -> Any:
    """Return the group's inputs as one batch."""
    if len(group) == 1:
        return group[0].inputs
    sizes = [batch.samples for batch in group]

    def join(*nodes: Any) -> Any:
        if _are_per_sample_lists(nodes, sizes):
            return [item for node in nodes for item in node]
        if not all(isinstance(node, Tensor) and node.ndim for node in nodes):
            if any(node != nodes[0] for node in nodes):
                raise DimensionError("an input without an axis of samples differs within a norm group")
            return nodes[0]
        if [len(node) for node in nodes] != sizes:
            raise DimensionError(
                f"an input has shape {tuple(nodes[0].shape)} for {sizes[0]} samples; "
                "norm groups need the samples along its first axis, so use norm_group=1"
            )
        if len(shapes := {tuple(node.shape[1:]) for node in nodes}) > 1:
            raise DimensionError(f"the samples of a norm group need one shape; found {sorted(shapes)}")
        return torch.cat(nodes)

    def join_children(*nodes: Any) -> Any:
        if _are_per_sample_lists(nodes, sizes) or pytree.tree_is_leaf(nodes[0]):
            return join(*nodes)
        return pytree.tree_map(join_children, *nodes, is_leaf=lambda node: node is not nodes[0])

    # A list at the top holds the model's arguments, never samples.
    inputs = [expand(tuple(batch.inputs) if type(batch.inputs) is list else batch.inputs) for batch in group]
    with _regrouping():
        joined = collapse(join_children(*inputs))
    return list(joined) if type(group[0].inputs) is list else joined


def split(values: Any, sizes: Sequence[int], what: str | None, whole: Iterable[Tensor] = ()) -> list[Any]:
    """Split a pytree along the first axis into one part for each replica. Each part gets every scalar, and `whole`.

    A tensor whose length is not `sum(sizes)` raises an error that names `what`, or goes to each part if `what` is None.
    """
    if len(sizes) == 1:
        return [values]
    shared = set(map(id, whole))

    def parts(leaf: Any) -> Sequence[Any]:
        if type(leaf) is list:
            return [leaf[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        if isinstance(leaf, Tensor) and leaf.ndim and id(leaf) not in shared:
            if len(leaf) == sum(sizes):
                return leaf.split(list(sizes))
            if what is not None:
                raise DimensionError(
                    f"{what} has shape {tuple(leaf.shape)} for {sum(sizes)} samples; "
                    "norm groups need the samples along its first axis"
                )
        return [leaf] * len(sizes)

    def is_samples(node: Any) -> bool:
        return is_per_sample_list(node, sum(sizes)) and any(isinstance(x, Tensor) for x in pytree.tree_leaves(node))

    leaves, structure = pytree.tree_flatten(expand(values), is_leaf=is_samples)
    with _regrouping():
        return [collapse(structure.unflatten(replica)) for replica in zip(*map(parts, leaves), strict=True)]


def _are_per_sample_lists(nodes: Sequence[Any], sizes: Sequence[int]) -> bool:
    if not all(type(node) is list and len(node) == size for node, size in zip(nodes, sizes, strict=True)):
        return False
    return any(map(is_per_sample_list, nodes, sizes))


def _regrouping() -> AbstractContextManager[None]:
    frame = active_frame()
    return frame.means.regrouping() if frame and frame.means else nullcontext()
