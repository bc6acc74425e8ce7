"""Infers which of a file's tensors are trainable weights, and which are batch norm statistics.

ONNX does not record which tensors were parameters. The heuristic looks at how each tensor is combined with the data,
and then at its values. docs/onnx.md states the rules for users, who can override them by name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum
from functools import partial

from torch import Tensor

from treadle.onnx.graph import Graph, Node


class _Use(IntEnum):
    """How strongly a use suggests that a tensor is a weight. A tensor is judged by its strongest use."""

    NONE = 0
    ANGLE = 1
    """Feeds a Sin or Cos. A tensor that multiplies the inputs on the way there holds frequencies, and is no weight."""
    OTHER = 2
    """Any other use that gets a gradient, such as a fill value or an initial state."""
    PIXEL_TERM = 3
    """A TERM on a convolutional network's input, before any layer. It is often the image normalization."""
    TERM = 4
    """Added to, multiplied with or concatenated to the data."""
    WEIGHT = 5
    """An input at which a layer takes its weights; see `_WEIGHT_INPUTS`."""


_WEIGHT_INPUTS: dict[str, Collection[int]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "CausalConvWithState", "LayerNormalization"], (1, 2)),
    **dict.fromkeys(["BatchNormalization", "GroupNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["PRelu", "RMSNormalization"], (1,)),
    **dict.fromkeys(["DeformConv", "GroupedMatMul"], (1, 3)),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], (1, 2, 3, 7)),
    **dict.fromkeys(["Einsum", "Gemm", "MatMul"], range(64)),
    "Gather": (0,),
}
_SETTING_INPUTS: dict[str, Collection[int]] = {
    **dict.fromkeys(["Div", "GridSample", "Pow", "Sub"], (1,)),
    **dict.fromkeys(["Clip", "RotaryEmbedding"], (1, 2)),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "Pad", "SoftmaxCrossEntropyLoss"], (2,)),
    **dict.fromkeys(["Max", "Min"], range(64)),
    "BatchNormalization": (3, 4),
    "OneHot": (0, 2),
}
_DATA_MOVEMENT = {"Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_DATA_MOVEMENT |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
_ROUNDING = {"Ceil", "Floor", "Round", "Sign"}


def find_weights(
    graph: Graph, tensors: Mapping[str, Tensor], constant_nodes: Collection[str], producer: str
) -> list[str]:
    """Return the names of the weights among the float `tensors`. `constant_nodes` names those from Constant nodes."""
    uses = _Uses(graph).strongest
    # If the weights are initializers, then Constant nodes hold literals from the model's source code.
    has_initializers = any(uses[name] == _Use.WEIGHT for name in tensors if name not in constant_nodes)
    literals = constant_nodes if has_initializers else ()

    def literal(name: str, uniform: bool) -> bool:
        """Whether a tensor looks like a source code literal. `uniform` means that all its elements are equal.

        PyTorch's exporters put literals in Constant nodes, or name tensors of all 1s or all 0s `val_<n>`.
        """
        if producer == "pytorch" and (name in literals or (uniform and re.fullmatch(r"val_\d+", name))):
            return uniform or uses[name] != _Use.WEIGHT
        return uniform and name in literals

    return [name for name, tensor in tensors.items() if _is_weight(tensor, uses[name], partial(literal, name))]


def tensors_with_gradient(graph: Graph, loss: str) -> set[str]:
    """Return the names of the values that get a gradient from `loss`, even a zero gradient through Round or Floor."""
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
                if not statistic and not (node.operator and node.operator.is_python_argument(position)):
                    found.add(name)

    visit(graph)
    return found


def find_statistics(
    graph: Graph, stored: Collection[str], is_training: Callable[[Node], bool] = bool
) -> tuple[list[str], list[Node]]:
    """Set `state_updates`. Return the statistics' names, and the batch norms with computed or shared statistics."""
    readers = defaultdict(list)
    for node in graph.walk():
        for position, name in enumerate(node.inputs):
            readers[name].append((node.op_type, position, tuple(node.inputs[1:])))
    names, fixed = [], []
    for node in graph.walk():
        if node.op_type == "BatchNormalization" and is_training(node):
            if all(name in stored and len(set(readers[name])) == 1 for name in node.inputs[3:]):
                node.state_updates = {1: node.inputs[3], 2: node.inputs[4]}
                names += node.inputs[3:]
            else:
                fixed.append(node)
    return list(dict.fromkeys(names)), fixed


def _is_weight(tensor: Tensor, use: _Use, literal: Callable[[bool], bool]) -> bool:
    if use <= _Use.ANGLE or not tensor.numel() or not tensor.ndim:
        return False
    low, high = (bound.item() for bound in tensor.aminmax())
    additive_mask = low <= -1e4 and (use != _Use.WEIGHT or high <= 0)
    if additive_mask or literal(low == high):
        return False
    if low == high:
        return use == _Use.WEIGHT or (use >= _Use.PIXEL_TERM and tensor.numel() > (3 if use == _Use.PIXEL_TERM else 1))
    binary = (low, high) == (0, 1) and bool(((tensor == 0) | (tensor == 1)).all())
    # Detect a positional encoding by its first row: sin(0) and cos(0). A padding embedding's zero row matches too.
    first = set(tensor.reshape(-1, tensor.shape[-1])[0].tolist())
    sinusoids = low >= -1 and high <= 1 and first <= {0, 1} and not binary
    if use == _Use.WEIGHT:
        return not (sinusoids and high > 0.9999)
    return not (binary or sinusoids or (use == _Use.PIXEL_TERM and tensor.numel() == 3))


class _Uses:
    """Finds each tensor's strongest `_Use`, by walking back from the outputs as the gradient does."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.walk())
        inner = [subgraph for node in nodes for subgraph in node.subgraphs]
        self._producers = {name: node for node in nodes for name in node.outputs}
        self._data = {name for each in (graph, *inner) for name in each.inputs}
        self._before_layers = set(graph.inputs)
        """The values that derive from the graph's inputs without passing through a layer."""
        self._has_conv = any(node.op_type == "Conv" for node in nodes)
        for node in nodes:
            data = [name for _, name in _operands(node) if name in self._data]
            if data or node.subgraphs:
                self._data.update(filter(None, node.outputs))
            layer = any(p in _WEIGHT_INPUTS.get(node.op_type, ()) and name not in data for p, name in _operands(node))
            if data and self._before_layers.issuperset(data) and not layer:
                self._before_layers.update(node.outputs)
        self._softmax_inputs = {node.inputs[0] for node in nodes if node.op_type == "Softmax"}

        self.strongest: dict[str, _Use] = defaultdict(lambda: _Use.NONE)
        self.strongest |= {name: _Use.TERM for each in (graph, *inner) for name in each.outputs}
        for node in reversed(nodes):
            use = max(self.strongest[name] for name in node.outputs if name)
            if use and _passes_gradients(node):
                for position, name in _operands(node):
                    if not (node.operator and node.operator.is_python_argument(position)):
                        self.strongest[name] = max(self.strongest[name], self._use(node, position, use))

    def _use(self, node: Node, position: int, result: _Use) -> _Use:
        """Return the `_Use` of the input at `position`, given the `_Use` of the node's outputs as `result`."""
        kind, data = node.op_type, [name for _, name in _operands(node) if name in self._data]
        is_data = node.inputs[position] in self._data
        if kind in ("Cos", "Sin"):
            return _Use.ANGLE
        if kind in _DATA_MOVEMENT and (is_data or not data):
            return result
        if is_data:
            return _Use.TERM
        raw = self._before_layers.issuperset(data)
        frequencies = result == _Use.ANGLE and raw and kind in ("Einsum", "MatMul", "Mul")
        if frequencies or position in _SETTING_INPUTS.get(kind, ()):
            return _Use.NONE
        if position in _WEIGHT_INPUTS.get(kind, ()) or (kind == "Add" and any(map(self._lacks_bias, data))):
            return _Use.WEIGHT
        if not data:
            return min(result, _Use.TERM)
        if kind not in ("Add", "Concat", "Mul", "Sum") or (kind == "Add" and node.outputs[0] in self._softmax_inputs):
            return _Use.OTHER
        return _Use.PIXEL_TERM if raw and self._has_conv else _Use.TERM

    def _lacks_bias(self, name: str) -> bool:
        """Whether `name` is the output of a convolution or matrix product with weights and no bias."""
        producer = self._producers.get(name)
        if producer is None or producer.op_type not in ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"):
            return False
        return len(producer.reads) == 2 and not self._data.issuperset(producer.reads)


def _operands(node: Node) -> list[tuple[int, str]]:
    """Return the position and name of each input whose elements the node reads, not just its shape or dtype."""
    count = {"CastLike": 1, "Shape": 0, "Size": 0}.get(node.op_type)
    return [(position, name) for position, name in enumerate(node.inputs[:count]) if name]


def _passes_gradients(node: Node) -> bool:
    if node.op_type == "Cast":
        return node.attributes["to"].is_floating_point
    return node.op_type != "DynamicQuantizeLinear" and (node.operator is None or node.operator.differentiable)
