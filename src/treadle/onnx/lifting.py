"""Lifts a graph's fixed batch size, usually 1, so that the graph runs on any multiple of that size.

The batch is split into chunks of the fixed size, and `torch.vmap` maps each node over the chunks. The graph still
sees the shapes that it was exported with, so no constant has to be rewritten. Some operators take all chunks as one
batch instead: batch norm so that its statistics cover them all, and the others for speed.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle.engine.core import pytree
from treadle.onnx.graph import Node
from treadle.onnx.values import Stacked

# The batch axis of each input and of each result, by position. Those without a batch axis are left out.
_Axes = tuple[Mapping[int, int], Mapping[int, int]]
_FIRST: _Axes = {0: 0}, {0: 0}
_TIME_FIRST: _Axes = {0: 1, 4: 0, 5: 1, 6: 1}, {0: 2, 1: 1, 2: 1}
_BATCH_FIRST: _Axes = dict.fromkeys(_TIME_FIRST[0], 0), dict.fromkeys(_TIME_FIRST[1], 0)
_MERGED_AXES = dict.fromkeys(["BatchNormalization", "Conv", "ConvTranspose"], _FIRST)
_MERGED_AXES |= dict.fromkeys(["GRU", "LSTM", "RNN"], _TIME_FIRST)
# Pools are merged too, because under vmap the compiler drops channels_last and transposes before each convolution.
_MERGED_AXES |= dict.fromkeys(["AveragePool", "GlobalAveragePool", "MaxPool"], _FIRST)
_ELEMENTWISE = {"Add", "Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu", "Sigmoid", "Sum"}


def apply(function: Callable[..., Any], operands: Sequence[Any], chunks: int, node: Node | None) -> Any:
    """Call a function of tensors on operands of which some may be `Stacked`."""
    leaves, structure = pytree.tree_flatten(list(operands))
    stacked = [leaf.tensor for leaf in leaves if isinstance(leaf, Stacked)]
    random = node is not None and node.operator is not None and node.operator.random
    if not stacked and not (random and not any(isinstance(leaf, Tensor) for leaf in leaves)):
        return function(*operands)
    if node is not None and node.op_type == "BitCast":  # BitCast is elementwise, and torch 2.11 cannot vmap it.
        return tuple(map(Stacked, function(*stacked)))
    if node is not None and (axes := _batch_axes(node, operands)):
        return _as_one_batch(function, operands, chunks, axes)

    def per_chunk(_: Tensor, *tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        result = function(*structure.unflatten(next(remaining) if isinstance(x, Stacked) else x for x in leaves))
        flattened[:] = pytree.tree_flatten(result)
        return [leaf for leaf in flattened[0] if leaf is not None]

    flattened: list[Any] = []
    # Fused attention has no vmap rule, so use the math kernel. `torch.empty` gives vmap a size if `stacked` is empty.
    with sdpa_kernel(SDPBackend.MATH) if node and node.op_type == "Attention" else nullcontext():
        results = iter(torch.vmap(per_chunk, randomness="different")(torch.empty(chunks), *stacked))
    return flattened[1].unflatten(None if leaf is None else Stacked(next(results)) for leaf in flattened[0])


def _batch_axes(node: Node, operands: Sequence[Any]) -> _Axes | None:
    """Return the batch axes if the node can take all chunks as one batch, and None if it needs vmap."""
    stacked = {position: x.tensor for position, x in enumerate(operands) if isinstance(x, Stacked)}
    if node.op_type in _ELEMENTWISE:
        images = all(x.ndim == 5 for x in stacked.values()) and len({x.shape[1] for x in stacked.values()}) == 1
        broadcasts = all(x.ndim < 4 for x in operands if isinstance(x, Tensor)) and not node.attributes.get("broadcast")
        return (dict.fromkeys(stacked, 0), {0: 0}) if images and broadcasts else None
    axes = _BATCH_FIRST if node.attributes.get("layout") else _MERGED_AXES.get(node.op_type)
    returns_indices = node.op_type == "MaxPool" and len(node.outputs) > 1
    return axes if axes and stacked.keys() <= axes[0].keys() and not returns_indices else None


def _as_one_batch(function: Callable[..., Any], operands: Sequence[Any], chunks: int, axes: _Axes) -> tuple[Any, ...]:
    def merge(operand: Any, axis: int | None) -> Any:
        if axis is None or operand is None:
            return operand
        stack = operand.tensor if isinstance(operand, Stacked) else operand.expand(chunks, *operand.shape)
        return stack.movedim(0, axis).flatten(axis, axis + 1)

    def split(result: Any, axis: int | None) -> Any:
        if axis is None or result is None:
            return result
        return Stacked(result.unflatten(axis, (chunks, -1)).movedim(axis, 0))

    results = function(*(merge(operand, axes[0].get(position)) for position, operand in enumerate(operands)))
    return tuple(split(result, axes[1].get(position)) for position, result in enumerate(results))
