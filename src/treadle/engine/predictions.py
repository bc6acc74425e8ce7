"""Cuts the inputs of `Trainer.predict` into micro-batches, and joins their outputs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core import collapse, expand, is_per_sample_list, pytree, tensors_in
from treadle.engine.data import join
from treadle.errors import DimensionError


def micro_batches(inputs: Any, samples: int, size: int) -> Iterator[Any]:
    """Cut along the first axis. Inputs that differ in length cannot be cut, and stay one batch."""
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    leaves, structure = pytree.tree_flatten(expand(inputs), is_leaf=lambda node: is_per_sample_list(node, samples))
    has_axis = [type(leaf) is list or bool(getattr(leaf, "ndim", 0)) for leaf in leaves]
    if any(cut and len(leaf) != samples for leaf, cut in zip(leaves, has_axis, strict=True)):
        yield inputs
        return
    for start in range(0, samples, size):
        parts = (leaf[start : start + size] if cut else leaf for leaf, cut in zip(leaves, has_axis, strict=True))
        yield collapse(structure.unflatten(parts))


def join_outputs(results: Iterable[tuple[int, Any]], total: int | None, axis: int) -> Any:
    """Concatenate (samples, output) pairs on the host, and pad other axes with NaN where their lengths differ.

    `total` is the number of samples, if the inputs were cut by `micro_batches`. `axis` is the inputs' batch axis.
    """
    sizes, outputs = [], []
    for samples, output in results:
        sizes.append(samples)
        outputs.append(pytree.tree_map_only(Tensor, Tensor.cpu, expand(output)))
    if not outputs:
        raise DimensionError("the inputs have no samples")
    if len(outputs) == 1:
        return collapse(outputs[0])

    def is_samples(node: Any) -> bool:
        return is_per_sample_list(node, sizes[0]) and bool(tensors_in(node))

    first, structure = pytree.tree_flatten(outputs[0], is_leaf=is_samples)
    columns = list(zip(first, *map(structure.flatten_up_to, outputs[1:]), strict=True))
    main = next((parts for parts in columns if type(parts[0]) is list or getattr(parts[0], "shape", None)), ())
    shapes = [tuple(getattr(part, "shape", [len(part)])) for part in main]
    time_first = any(shape[0] != size and shape[1:2] == (size,) for shape, size in zip(shapes, sizes, strict=False))
    if main and not axis and (time_first if total is None else sum(map(len, main)) != total):
        raise DimensionError(
            f"the output has shape {shapes[0]} for {sizes[0]} samples; "
            "inputs and outputs need the samples along their first axis, or else give Trainer a `batch_axis`"
        )
    return collapse(structure.unflatten(_join(parts, sizes, axis) for parts in columns))


def _join(parts: tuple[Any, ...], sizes: list[int], preferred: int) -> Any:
    if isinstance(parts[0], Tensor):
        # An output may have its samples elsewhere than the inputs, as an RNN's final state does.
        fits = (n for n in (preferred, 0, 1) if [part.shape[n : n + 1] for part in parts] == [(x,) for x in sizes])
        axis = next(fits, 0)
        return join([part.transpose(0, axis) for part in torch.atleast_1d(parts)], math.nan).transpose(0, axis)
    if type(parts[0]) is list:
        return [item for part in parts for item in part]
    # Another object, such as an attention cache, has no joined form unless every batch returned the same.
    return (
        parts[0]
        if all(part is parts[0] or (isinstance(part, (str, int, float)) and part == parts[0]) for part in parts)
        else None
    )
