"""The containers of tensors that all parts of the engine share."""

from typing import Any, NamedTuple

from torch import Tensor

from treadle.engine.core.torch_internals import foreach_copy, pytree

Tensors = dict[str, Tensor]


class MicroBatch(NamedTuple):
    inputs: Any
    target: Any
    samples: int


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def stored_values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def copy_into(destination: Tensors, values: Tensors) -> None:
    """Copy each of `values` into the tensor of the same name in `destination`, unless they are the same object."""
    targets, sources = [], []
    for name, value in values.items():
        if value is not (target := destination[name]):
            targets.append(target.detach() if target.requires_grad else target)
            sources.append(value.detach() if value.requires_grad else value)
    if targets:
        foreach_copy(targets, sources)
