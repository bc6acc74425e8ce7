"""The containers of tensors that all parts of the engine share, and copies of them."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from treadle.engine.core.torch_internals import foreach_copy, outside_modes, pytree

Tensors = dict[str, Tensor]


class MicroBatch(NamedTuple):
    inputs: Any
    target: Any
    samples: int
    densities: Tensor | None = None
    """If this is one of several parts of a batch, the whole batch's counts per sample. See `means/intercept.py`."""


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_per_sample_list(node: Any, samples: int) -> bool:
    """Return whether `node` is a list with an item for each sample, and not one of several batch-first tensors."""
    if type(node) is not list or len(node) != samples:
        return False
    return not (tensors := tensors_in(node)) or any(tensor.shape[:1] != (samples,) for tensor in tensors)


def per_sample_lists(tree: Any, samples: int) -> list[Any]:
    nodes = pytree.tree_leaves(tree, is_leaf=lambda node: is_per_sample_list(node, samples))
    return [node for node in nodes if type(node) is list]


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


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from pageable memory without waiting. CUDA reads the source before it returns, but MPS may not."""
    return tensor.to(device, non_blocking=device.type != "mps")


def constant(values: ArrayLike, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `like.new_tensor(values, dtype=dtype)`, from a cache. The caller must not write to it.

    Making a tensor from Python numbers is a blocking copy, for which the host waits until the device is idle.
    """
    if torch.compiler.is_compiling():  # Dynamo and the ONNX exporter store a literal.
        return torch.tensor(values, dtype=dtype or like.dtype, device=like.device)
    array = np.asarray(values)
    return _cached(array.tobytes(), array.dtype.str, array.shape, dtype or like.dtype, like.device)


@functools.lru_cache(256)
def _cached(content: bytes, kind: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with outside_modes():  # So that a trace gets a real tensor, and the first pass makes the same calls as the others.
        return upload(torch.tensor(np.frombuffer(content, kind).reshape(shape), dtype=dtype), device)
