"""Runs a graph whose batch size is fixed, usually at 1, on a multiple of that size.

Nothing is guessed about which constants hold the batch size. The graph keeps seeing the shapes that it
was exported with, and `torch.vmap` maps each node over the stack of batches. Some operators take the
whole stack as one batch instead: batch norm so that its statistics span it, and the others for speed.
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

# The batch axis of the inputs and of the results that have one, by position.
_Axes = tuple[Mapping[int, int], Mapping[int, int]]
_FIRST: _Axes = {0: 0}, {0: 0}
_TIME_FIRST: _Axes = {0: 1, 4: 0, 5: 1, 6: 1}, {0: 2, 1: 1, 2: 1}
_BATCH_FIRST: _Axes = dict.fromkeys(_TIME_FIRST[0], 0), dict.fromkeys(_TIME_FIRST[1], 0)
_WHOLE_STACK = dict.fromkeys(["BatchNormalization", "Conv", "ConvTranspose"], _FIRST)
_WHOLE_STACK |= dict.fromkeys(["GRU", "LSTM", "RNN"], _TIME_FIRST)
# Were these mapped, the compiler would lay their results out afresh, and transpose them for each convolution.
_WHOLE_STACK |= dict.fromkeys(["AveragePool", "GlobalAveragePool", "MaxPool"], _FIRST)
_ELEMENTWISE = {"Add", "Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu", "Sigmoid", "Sum"}


def apply(function: Callable[..., Any], operands: Sequence[Any], stacks: int, node: Node | None) -> Any:
    """Call a function of tensors on operands of which some may be `Stacked`."""
    leaves, structure = pytree.tree_flatten(list(operands))
    stacked = [leaf.tensor for leaf in leaves if isinstance(leaf, Stacked)]
    random = node is not None and node.operator is not None and node.operator.random
    if not stacked and not (random and not any(isinstance(leaf, Tensor) for leaf in leaves)):
        return function(*operands)
    if node is not None and node.op_type == "BitCast":  # It is elementwise, and torch 2.11 cannot map it.
        return tuple(map(Stacked, function(*stacked)))
    if node is not None and (axes := _batch_axes(node, operands)):
        return _as_one_batch(function, operands, stacks, axes)

    def each(_: Tensor, *tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        result = function(*structure.unflatten(next(remaining) if isinstance(x, Stacked) else x for x in leaves))
        form[:] = pytree.tree_flatten(result)
        return [leaf for leaf in form[0] if leaf is not None]

    form: list[Any] = []
    # The first argument gives the length to a random operator that has no inputs. Fused attention cannot be mapped.
    with sdpa_kernel(SDPBackend.MATH) if node and node.op_type == "Attention" else nullcontext():
        results = iter(torch.vmap(each, randomness="different")(torch.empty(stacks), *stacked))
    return form[1].unflatten(None if leaf is None else Stacked(next(results)) for leaf in form[0])


def _batch_axes(node: Node, operands: Sequence[Any]) -> _Axes | None:
    """Return None unless the node can take the whole stack as one batch."""
    stacked = {position: x.tensor for position, x in enumerate(operands) if isinstance(x, Stacked)}
    if node.op_type in _ELEMENTWISE:
        images = all(x.ndim == 5 for x in stacked.values()) and len({x.shape[1] for x in stacked.values()}) == 1
        plain = all(x.ndim < 4 for x in operands if isinstance(x, Tensor)) and not node.attributes.get("broadcast")
        return (dict.fromkeys(stacked, 0), {0: 0}) if images and plain else None
    axes = _BATCH_FIRST if node.attributes.get("layout") else _WHOLE_STACK.get(node.op_type)
    counts_places = node.op_type == "MaxPool" and len(node.outputs) > 1
    return axes if axes and stacked.keys() <= axes[0].keys() and not counts_places else None


def _as_one_batch(function: Callable[..., Any], operands: Sequence[Any], stacks: int, axes: _Axes) -> tuple[Any, ...]:
    def joined(operand: Any, axis: int | None) -> Any:
        if axis is None or operand is None:
            return operand
        stack = operand.tensor if isinstance(operand, Stacked) else operand.expand(stacks, *operand.shape)
        return stack.movedim(0, axis).flatten(axis, axis + 1)

    def parted(result: Any, axis: int | None) -> Any:
        if axis is None or result is None:
            return result
        return Stacked(result.unflatten(axis, (stacks, -1)).movedim(axis, 0))

    results = function(*(joined(operand, axes[0].get(position)) for position, operand in enumerate(operands)))
    return tuple(parted(result, axes[1].get(position)) for position, result in enumerate(results))
