"""Quantises a float export with ONNX Runtime's static quantiser, and chooses which layers take part.

The scales are fixed by calibration, so an image's prediction does not depend on the others in its batch, as it does
with dynamic quantisation.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnxruntime import quantization
from onnxruntime.quantization.onnx_model import ONNXModel

from treadle.errors import UnsupportedError
from treadle.vision.export.simplify import session_options
from treadle.vision.networks.onnx_export import LOGITS

_LINEAR = ("MatMul", "Gemm")
_BETWEEN_CONVOLUTIONS = ("Relu", "Clip", "MaxPool", "Add")
_OUTLIER_IMAGES = 8
_MAX_RANGE = 64
"""In standard deviations of the median channel. At this range, one of those is 4 of uint8's 255 steps."""


class _Images(quantization.CalibrationDataReader):
    def __init__(self, name: str, pixels: NDArray[np.uint8]) -> None:
        self._feeds = ({name: image[None].astype(np.float32)} for image in pixels)

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        return next(self._feeds, None)


def quantised(model: ModelProto, pixels: NDArray[np.uint8], scratch: Path) -> ModelProto:
    """Return the model with QuantizeLinear and DequantizeLinear nodes, calibrated on `pixels`. This changes `model`."""
    for number, node in enumerate(model.graph.node):  # The quantiser selects nodes by name, which ONNX leaves optional.
        node.name = f"{node.op_type}{number}"
    if not (nodes := _nodes_to_quantise(model.graph)):
        raise UnsupportedError(
            "--int8 has nothing to quantise in this model, since the first layer, depthwise convolutions and the head "
            "stay in float32; leave it out"
        )
    if (opset := next(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))) < 13:
        raise UnsupportedError(f"--int8 needs ONNX opset 13 or later, and this model is from a file of opset {opset}")
    outliers = _with_outliers(model, [*{node.input[0] for node in nodes if node.op_type in _LINEAR}], pixels)
    onnx.save(model, source := scratch / "to_quantise.onnx")
    with _no_warnings():
        quantization.quantize_static(
            source,
            target := scratch / "quantised.onnx",
            _Images(model.graph.input[0].name, pixels),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            # Weights get 7 bits. With 8, x86 CPUs without VNNI overflow the int16 in which they sum two products.
            reduce_range=True,
            # A linear layer's result goes on to float operators, so rounding it would gain nothing.
            extra_options={"OpTypesToExcludeOutputQuantization": [*_LINEAR]},
        )
    return _with_float_tensors(onnx.load(target), outliers)


def _nodes_to_quantise(graph: GraphProto) -> list[NodeProto]:
    """Return the backbone's convolutions and linear layers, and the nodes that keep convolutions joined in uint8.

    The head and all after it stay in float. So do depthwise convolutions and a first convolution, which have few
    weights and lose the most accuracy.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}

    def is_layer(node: NodeProto) -> bool:
        return node.op_type in ("Conv", *_LINEAR) and node.input[1] in weights

    head = [*filter(is_layer, _ancestors(graph, LOGITS))][-1:]
    backbone = _ancestors(graph, head[0].input[0]) if head else []
    layers = [
        node
        for index, node in enumerate(filter(is_layer, backbone))
        if node.op_type in _LINEAR or (index > 0 and weights[node.input[1]].dims[1] > 1)
    ]
    convolutions = [node for node in layers if node.op_type == "Conv"]
    in_uint8 = {name for node in convolutions for name in (node.input[0], node.output[0])}
    joins = []
    for node in (node for node in backbone if node.op_type in _BETWEEN_CONVOLUTIONS):
        if in_uint8.issuperset(node.input[: 2 if node.op_type == "Add" else 1]):
            in_uint8.add(node.output[0])
            joins.append(node)
    return layers + joins


def _ancestors(graph: GraphProto, tensor: str) -> list[NodeProto]:
    """Return the nodes that `tensor` is computed from, in the graph's order."""
    needed, nodes = {tensor}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def _with_outliers(model: ModelProto, tensors: Sequence[str], pixels: NDArray[np.uint8]) -> set[str]:
    """Return the `tensors` in which a few huge values would leave too few steps for the rest, as in transformers."""
    if not tensors:
        return set()
    outputs = len(model.graph.output)
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in tensors)
    session = onnxruntime.InferenceSession(model.SerializeToString(), session_options(), ["CPUExecutionProvider"])
    del model.graph.output[outputs:]
    moments: dict[str, list[NDArray[np.float32]]] = {name: [] for name in tensors}
    for image in pixels[:_OUTLIER_IMAGES]:
        arrays = session.run(tensors, {model.graph.input[0].name: image[None].astype(np.float32)})
        for name, array in zip(tensors, arrays, strict=True):
            x = array.reshape(-1, array.shape[-1])
            moments[name].append(np.stack([x.min(0), x.max(0), x.mean(0), x.var(0)]))
    found = set()
    for name in tensors:
        lows, highs, means, variances = np.stack(moments[name], 1)
        spread = np.sqrt(np.median(variances.mean(0) + means.var(0)))
        if max(highs.max(), 0) - min(lows.min(), 0) > _MAX_RANGE * spread:
            found.add(name)
    return found


def _with_float_tensors(model: ModelProto, tensors: set[str]) -> ModelProto:
    """Remove the rounding of `tensors`. The layers that read them keep their int8 weights.

    ONNX Runtime runs those in float or, in later versions, with a scale for each small block of the input.
    """
    editor, nodes = ONNXModel(model), model.graph.node
    for quantise in [node for node in nodes if node.op_type == "QuantizeLinear" and node.input[0] in tensors]:
        for dequantise in [node for node in nodes if quantise.output[0] in node.input]:
            editor.replace_input_of_all_nodes(dequantise.output[0], quantise.input[0])
            editor.remove_node(dequantise)
        editor.remove_node(quantise)
    editor.clean_initializers()
    return model


@contextmanager
def _no_warnings() -> Iterator[None]:
    """The quantiser warns through the root logger, and `logging.warning` would give that a handler for good."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        root.removeHandler(handler)
