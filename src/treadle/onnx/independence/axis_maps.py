"""For each operator, the axes that it treats as a batch: it computes each index alone, and all of them alike.

An operator that is missing here has no such axis, so a new one is safe until it gets an entry.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import Any

from treadle.onnx.graph import Node
from treadle.onnx.values import Value, numbers_of, shape_and_dtype

AxisMap = dict[int, int]
"""Maps each batch-like axis of an input to the axis of the first output that it becomes."""


@dataclass(frozen=True)
class Call:
    """A node with its inputs, and the rank of its first output."""

    node: Node
    inputs: Sequence[Value]
    output_rank: int

    def rank(self, position: int = 0) -> int:
        value = self.inputs[position] if position < len(self.inputs) else None
        return 0 if value is None else len(shape_and_dtype(value)[0])

    def numbers(self, position: int, attribute: str) -> list[Any]:
        """Return a setting that is an input in newer opsets, and an attribute in older ones."""
        if position < len(self.inputs) and self.inputs[position] is not None:
            return numbers_of(self.inputs[position])
        return list(self.node.attributes.get(attribute) or ())

    def axis(self) -> int:
        return self.node.attributes["axis"] % self.rank()

    def all_but(self, axes: Collection[int]) -> AxisMap:
        excluded = {axis % self.rank() for axis in axes}
        return {axis: axis for axis in range(self.rank()) if axis not in excluded}

    def broadcast(self, position: int) -> AxisMap:
        offset = self.output_rank - self.rank(position)
        return {axis: axis + offset for axis in range(self.rank(position))}


_Rule = Callable[[Call], list[AxisMap]]
_RULES: dict[str, _Rule] = {}


def axis_maps(call: Call) -> list[AxisMap]:
    """Return an `AxisMap` for each input."""
    rule = None if call.node.domain else _RULES.get(call.node.op_type)
    maps = rule(call) if rule else []
    return [maps[position] if position < len(maps) else {} for position in range(len(call.inputs))]


def output_axis(node: Node, output: int, axis: int) -> int | None:
    """Return the axis of output number `output` that corresponds to `axis` of the first one."""
    if output and node.op_type in ("GRU", "LSTM", "RNN"):
        return 0 if node.attributes.get("layout") else 1
    return None if output and node.op_type in ("BatchNormalization", "MaxPool") else axis


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_rule(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr "
    "BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual "
    "HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow "
    "PRelu RandomNormalLike RandomUniformLike Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt "
    "Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"
)
def _elementwise(call: Call) -> list[AxisMap]:
    maps = [call.broadcast(position) for position in range(len(call.inputs))]
    if call.node.attributes.get("broadcast") and call.node.attributes.get("axis") is not None:  # Opset 6.
        maps[1] = {axis: axis + call.axis() for axis in maps[1]}
    return maps


@_rule("Expand")
def _expand(call: Call) -> list[AxisMap]:
    return [call.broadcast(0)]


@_rule(
    "AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool "
    "GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth STFT"
)
def _image_layer(call: Call) -> list[AxisMap]:
    return [{0: 0}]


@_rule("BatchNormalization")
def _batch_norm(call: Call) -> list[AxisMap]:
    """In training mode it does mix the samples, but lifting gives it all of them at once."""
    return [call.all_but([1]) if call.node.attributes.get("spatial", 1) else {0: 0}]


@_rule("GridSample")
def _grid_sample(call: Call) -> list[AxisMap]:
    return [{0: 0}, {0: 0}]


@_rule("DeformConv")
def _deformable_convolution(call: Call) -> list[AxisMap]:
    return [{0: 0}, {}, {0: 0}, {}, {0: 0}]


@_rule("GRU LSTM RNN")
def _recurrent(call: Call) -> list[AxisMap]:
    source, target = (0, 0) if call.node.attributes.get("layout") else (1, 2)
    return [{source: target}, {}, {}, {}, {0: target}, {source: target}, {source: target}]


@_rule("Attention")
def _attention(call: Call) -> list[AxisMap]:
    batch = {0: 0}
    return [batch, batch, batch, batch if call.rank(3) == 4 else {}, batch, batch, batch]


@_rule("Concat GatherElements LpNormalization Scatter ScatterElements Split TopK")
def _along_one_axis(call: Call) -> list[AxisMap]:
    return [call.all_but([call.axis()]) if call.rank(k) == call.rank() else {} for k in range(len(call.inputs))]


@_rule("ConcatFromSequence")
def _join_sequence(call: Call) -> list[AxisMap]:
    """`call.inputs` are the items of the sequence."""
    joined = call.node.attributes["axis"] % call.output_rank
    if not call.node.attributes["new_axis"]:
        return [call.all_but([joined])] * len(call.inputs)
    return [{axis: axis + (axis >= joined) for axis in range(call.rank())}] * len(call.inputs)


@_rule("Hardmax LogSoftmax Softmax")
def _softmax(call: Call) -> list[AxisMap]:
    return [call.all_but([call.axis()] if call.node.opset >= 13 else range(call.axis(), call.rank()))]


@_rule("LayerNormalization RMSNormalization")
def _layer_norm(call: Call) -> list[AxisMap]:
    return [call.all_but(range(call.axis(), call.rank())), call.broadcast(1), call.broadcast(2)]


@_rule("CumProd CumSum")
def _cumulative(call: Call) -> list[AxisMap]:
    return [call.all_but(call.numbers(1, "axis"))]


@_rule("Trilu")
def _triangle(call: Call) -> list[AxisMap]:
    return [call.all_but([-2, -1])]


@_rule("DequantizeLinear QuantizeLinear")
def _quantization(call: Call) -> list[AxisMap]:
    per_tensor = all(map(_is_single, call.inputs[1:]))
    if not per_tensor and call.rank(1) > 1:
        return []
    return [call.all_but([] if per_tensor else [call.node.attributes.get("axis", 1)])]


@_rule("Resize Tile Upsample")
def _resize(call: Call) -> list[AxisMap]:
    """The caller checks that an axis keeps its length, and then it is left as it was."""
    cropped = call.node.attributes.get("coordinate_transformation_mode", "").startswith("tf_")
    return [] if cropped else [call.all_but([])]


@_rule("Pad")
def _pad(call: Call) -> list[AxisMap]:
    pads, axes = call.numbers(1, "pads"), call.numbers(3, "axes") or range(call.rank())
    return [call.all_but([axis for k, axis in enumerate(axes) if pads[k] or pads[k + len(axes)]])]


@_rule("Slice")
def _slice(call: Call) -> list[AxisMap]:
    """The caller checks that an axis keeps its length, so only a reversal remains."""
    steps = call.numbers(4, "steps")
    axes = call.numbers(3, "axes") or range(len(steps))
    return [call.all_but([axis for axis, step in zip(axes, steps, strict=False) if step < 0])]


@_rule("Transpose")
def _transpose(call: Call) -> list[AxisMap]:
    order = call.node.attributes.get("perm") or range(call.rank())[::-1]
    return [{source % call.rank(): target for target, source in enumerate(order)}]


@_rule("Unsqueeze")
def _unsqueeze(call: Call) -> list[AxisMap]:
    added = {axis % call.output_rank for axis in call.numbers(1, "axes")}
    return [dict(enumerate(axis for axis in range(call.output_rank) if axis not in added))]


@_rule("Squeeze")
def _squeeze(call: Call) -> list[AxisMap]:
    ones = [axis for axis, length in enumerate(shape_and_dtype(call.inputs[0])[0]) if length == 1]
    return [_closed_up(call.all_but(call.numbers(1, "axes") or ones))]


@_rule(
    "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)
def _reduction(call: Call) -> list[AxisMap]:
    attributes = call.node.attributes
    axes = [call.axis()] if "axis" in attributes else call.numbers(1, "axes")
    kept = call.all_but(axes) if axes or attributes.get("noop_with_empty_axes") else {}
    return [kept if attributes["keepdims"] else _closed_up(kept)]


@_rule("Gather")
def _gather(call: Call) -> list[AxisMap]:
    picked, added = call.axis(), call.rank(1)
    data = {axis: axis if axis < picked else axis + added - 1 for axis in call.all_but([picked])}
    return [data, {axis: picked + axis for axis in range(added)}]


@_rule("GatherND")
def _gather_slices(call: Call) -> list[AxisMap]:
    shared = range(call.node.attributes.get("batch_dims", 0))
    return [{axis: axis for axis in shared}, {axis: axis for axis in range(call.rank(1) - 1)}]


@_rule("OneHot")
def _one_hot(call: Call) -> list[AxisMap]:
    classes = call.node.attributes["axis"] % call.output_rank
    return [{axis: axis + (axis >= classes) for axis in range(call.rank())}]


@_rule("ReverseSequence")
def _reverse_sequence(call: Call) -> list[AxisMap]:
    batch = call.node.attributes["batch_axis"]
    return [call.all_but([call.node.attributes["time_axis"]]), {0: batch}]


@_rule("MatMul")
def _matmul(call: Call) -> list[AxisMap]:
    left, right, rank = call.rank(0), call.rank(1), call.output_rank
    stacked = max(left, right, 2) - 2
    a, b = ({axis: axis + stacked - (own - 2) for axis in range(own - 2)} for own in (left, right))
    return [a | ({left - 2: stacked} if left > 1 else {}), b | ({right - 1: rank - 1} if right > 1 else {})]


@_rule("MatMulInteger QLinearMatMul")
def _quantized_matmul(call: Call) -> list[AxisMap]:
    """Only the left operand is followed, and only if its rows share one scale and zero point."""
    right, settings = (3, call.inputs[1:3]) if call.node.op_type == "QLinearMatMul" else (1, call.inputs[2:3])
    if call.rank(right) > 2 or not all(map(_is_single, settings)):
        return []
    return [{axis: axis for axis in range(call.rank() - 1)}]


@_rule("Gemm")
def _gemm(call: Call) -> list[AxisMap]:
    transposed_a, transposed_b = (int(bool(call.node.attributes[name])) for name in ("transA", "transB"))
    return [{transposed_a: 0}, {1 - transposed_b: 1}, call.broadcast(2)]


@_rule("Einsum")
def _einsum(call: Call) -> list[AxisMap]:
    left, arrow, result = call.node.attributes["equation"].replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in ascii_letters if left.count(letter) == 1))

    def labels(term: str, rank: int) -> list[str | int]:
        """Label the axes. Those under an ellipsis are numbered from the right, as they broadcast."""
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    targets = labels(result, call.output_rank)
    terms = [labels(term, call.rank(position)) for position, term in enumerate(left.split(","))]
    diagonal = {label for term in terms for label in term if term.count(label) > 1}
    kept = {label: target for target, label in enumerate(targets) if label not in diagonal}
    return [{axis: kept[label] for axis, label in enumerate(term) if label in kept} for term in terms]


def _closed_up(kept: AxisMap) -> AxisMap:
    """Renumber the axes that remain after the others are removed."""
    return {axis: target for target, axis in enumerate(kept)}


def _is_single(value: Value) -> bool:
    return value is None or max(shape_and_dtype(value)[0], default=1) == 1
