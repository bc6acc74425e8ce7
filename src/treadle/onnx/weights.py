"""Tells a file's weights and statistics from its other tensors.

ONNX does not record which tensors were parameters. This goes by where each one meets the data, and then
by its values. docs/onnx.md states the rules for users, who can overrule them by name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum
from functools import partial

from torch import Tensor

from treadle.onnx.graph import Graph, Node


class _Use(IntEnum):
    """How much a use speaks for a weight. A tensor counts by its strongest."""

    NONE = 0
    ANGLE = 1
    """On the way into a sine or cosine. What scales the positions there is a table of frequencies."""
    OTHER = 2
    """A fill value or an initial state, say."""
    PIXEL_TERM = 3
    """A term on the input of a convolutional network, before any layer."""
    TERM = 4
    """Added to, multiplied with or joined to the data."""
    SLOT = 5
    """Where a layer takes its weights."""


_SLOTS: dict[str, Collection[int]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "CausalConvWithState", "LayerNormalization"], (1, 2)),
    **dict.fromkeys(["BatchNormalization", "GroupNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["PRelu", "RMSNormalization"], (1,)),
    **dict.fromkeys(["DeformConv", "GroupedMatMul"], (1, 3)),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], (1, 2, 3, 7)),
    **dict.fromkeys(["Einsum", "Gemm", "MatMul"], range(64)),
    "Gather": (0,),
}
_SETTINGS: dict[str, Collection[int]] = {
    **dict.fromkeys(["Div", "GridSample", "Pow", "Sub"], (1,)),
    **dict.fromkeys(["Clip", "RotaryEmbedding"], (1, 2)),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "Pad", "SoftmaxCrossEntropyLoss"], (2,)),
    **dict.fromkeys(["Max", "Min"], range(64)),
    "BatchNormalization": (3, 4),
    "OneHot": (0, 2),
}
_MOVES = {"Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_MOVES |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
_ROUNDING = {"Ceil", "Floor", "Round", "Sign"}


def find_weights(graph: Graph, tensors: Mapping[str, Tensor], in_nodes: Collection[str], producer: str) -> list[str]:
    """Return the names of the weights among the float `tensors`. `in_nodes` are those from Constant nodes."""
    uses = _Uses(graph).found
    # An exporter that has initializers for weights uses Constant nodes for the literals in the source code.
    literals = in_nodes if any(uses[name] == _Use.SLOT for name in tensors if name not in in_nodes) else ()

    def literal(name: str, uniform: bool) -> bool:
        """PyTorch's exporters keep to that, or else number the ones and zeros that they make up."""
        if producer == "pytorch" and (name in literals or (uniform and re.fullmatch(r"val_\d+", name))):
            return uniform or uses[name] != _Use.SLOT
        return uniform and name in literals

    return [name for name, tensor in tensors.items() if _is_weight(tensor, uses[name], partial(literal, name))]


def reaching(graph: Graph, loss: str) -> set[str]:
    """Return the values that a gradient of `loss` comes to. Rounding hands on one of zero."""
    found = {loss}

    def visit(graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if found.isdisjoint(node.outputs) or not (_passes_gradients(node) or node.op_type in _ROUNDING):
                continue
            for inner in node.subgraphs:
                found.update(inner.outputs)
                visit(inner)
            for position, name in _operands(node):
                statistic = node.op_type == "BatchNormalization" and position > 2
                if not statistic and not (node.operator and node.operator.reads_on_host(position)):
                    found.add(name)

    visit(graph)
    return found


def find_statistics(
    graph: Graph, stored: Collection[str], moves: Callable[[Node], bool] = bool
) -> tuple[list[str], list[Node]]:
    """Have the batch norms move their statistics. Return the names, and the nodes that have none of their own."""
    readers = defaultdict(list)
    for node in graph.walk():
        for position, name in enumerate(node.inputs):
            readers[name].append((node.op_type, position, tuple(node.inputs[1:])))
    names, fixed = [], []
    for node in graph.walk():
        if node.op_type == "BatchNormalization" and moves(node):
            if all(name in stored and len(set(readers[name])) == 1 for name in node.inputs[3:]):
                node.updates = {1: node.inputs[3], 2: node.inputs[4]}
                names += node.inputs[3:]
            else:
                fixed.append(node)
    return list(dict.fromkeys(names)), fixed


def _is_weight(tensor: Tensor, use: _Use, literal: Callable[[bool], bool]) -> bool:
    if use <= _Use.ANGLE or not tensor.numel() or not tensor.ndim:
        return False
    low, high = (bound.item() for bound in tensor.aminmax())
    additive_mask = low <= -1e4 and (use != _Use.SLOT or high <= 0)
    if additive_mask or literal(low == high):
        return False
    if low == high:
        return use == _Use.SLOT or (use >= _Use.PIXEL_TERM and tensor.numel() > (3 if use == _Use.PIXEL_TERM else 1))
    binary = (low, high) == (0, 1) and bool(((tensor == 0) | (tensor == 1)).all())
    # At position 0, every sine is 0 and every cosine is 1. An embedding's row for padding is 0 too.
    first = set(tensor.reshape(-1, tensor.shape[-1])[0].tolist())
    sinusoids = low >= -1 and high <= 1 and first <= {0, 1} and not binary
    if use == _Use.SLOT:
        return not (sinusoids and high > 0.9999)
    return not (binary or sinusoids or (use == _Use.PIXEL_TERM and tensor.numel() == 3))


class _Uses:
    """Walks back from the outputs, as the gradient does."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.walk())
        inner = [subgraph for node in nodes for subgraph in node.subgraphs]
        self._makers = {name: node for node in nodes for name in node.outputs}
        self._fed = {name for each in (graph, *inner) for name in each.inputs}
        self._raw = set(graph.inputs)
        """What follows from the inputs before any layer."""
        self._images = any(node.op_type == "Conv" for node in nodes)
        for node in nodes:
            fed = [name for _, name in _operands(node) if name in self._fed]
            if fed or node.subgraphs:
                self._fed.update(filter(None, node.outputs))
            layer = any(p in _SLOTS.get(node.op_type, ()) and name not in fed for p, name in _operands(node))
            if fed and self._raw.issuperset(fed) and not layer:
                self._raw.update(node.outputs)
        self._scores = {node.inputs[0] for node in nodes if node.op_type == "Softmax"}

        self.found: dict[str, _Use] = defaultdict(lambda: _Use.NONE)
        self.found |= {name: _Use.TERM for each in (graph, *inner) for name in each.outputs}
        for node in reversed(nodes):
            use = max(self.found[name] for name in node.outputs if name)
            if use and _passes_gradients(node):
                for position, name in _operands(node):
                    if not (node.operator and node.operator.reads_on_host(position)):
                        self.found[name] = max(self.found[name], self._use(node, position, use))

    def _use(self, node: Node, position: int, result: _Use) -> _Use:
        """Return the use of one of a node's inputs, given that of its result."""
        kind, data = node.op_type, [name for _, name in _operands(node) if name in self._fed]
        fed = node.inputs[position] in self._fed
        if kind in ("Cos", "Sin"):
            return _Use.ANGLE
        if kind in _MOVES and (fed or not data):
            return result
        if fed:
            return _Use.TERM
        raw = self._raw.issuperset(data)
        frequencies = result == _Use.ANGLE and raw and kind in ("Einsum", "MatMul", "Mul")
        if frequencies or position in _SETTINGS.get(kind, ()):
            return _Use.NONE
        if position in _SLOTS.get(kind, ()) or (kind == "Add" and any(map(self._lacks_bias, data))):
            return _Use.SLOT
        if not data:
            return min(result, _Use.TERM)
        if kind not in ("Add", "Concat", "Mul", "Sum") or (kind == "Add" and node.outputs[0] in self._scores):
            return _Use.OTHER
        return _Use.PIXEL_TERM if raw and self._images else _Use.TERM

    def _lacks_bias(self, name: str) -> bool:
        """Whether this is the result of a product with weights, to which no bias has been added."""
        maker = self._makers.get(name)
        if maker is None or maker.op_type not in ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"):
            return False
        return len(maker.reads) == 2 and not self._fed.issuperset(maker.reads)


def _operands(node: Node) -> list[tuple[int, str]]:
    """The inputs whose content the node reads."""
    count = {"CastLike": 1, "Shape": 0, "Size": 0}.get(node.op_type)
    return [(position, name) for position, name in enumerate(node.inputs[:count]) if name]


def _passes_gradients(node: Node) -> bool:
    if node.op_type == "Cast":
        return node.attributes["to"].is_floating_point
    return node.op_type != "DynamicQuantizeLinear" and (node.operator is None or node.operator.differentiable)
