"""A session's model: the part of the graph that it runs, and each tensor's shape, type and role."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from popart.errors import as_popart_errors, popart_exception
from popart.interpreter import ShapeInference, placeholder
from popart.kernels import DOMAIN
from popart.options import Patterns
from popart.prefixes import GRADIENT
from popart.rewrites import crop_transposed_convolutions_at_the_end, softmax_grad_direct
from popart.subgraph_weights import hoist_initializers
from popart.tensor_ids import ParsedId
from popart.tensor_info import InputShapeInfo, TensorInfo
from treadle.onnx import files, registry
from treadle.onnx.graph import Graph, Node, walk_protos
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.parse import check_supported, parse
from treadle.onnx.tensors import StoredTensor, dtype_of
from treadle.onnx.values import Static, Value, shape_and_dtype
from treadle.onnx.weights import find_statistics, tensors_with_gradient

defaultAiOnnxOpset = 10
# ONNX gives these indices as INT64, and PopART as INT32.
INT32_OUTPUTS = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}
BROADCAST = "popart.broadcast:"
"""The prefix of the metadata key that marks an input as shared by all replicas."""


def read_model(source: files.Source) -> ModelProto:
    with as_popart_errors():
        model = files.read(source).model
    hoist_initializers(model.graph)
    for tensor in model.graph.initializer:
        # Graphcore's files pack two FLOAT16 values into each `int32_data` entry. Unpack them, because ONNX expects one.
        count = torch.Size(tensor.dims).numel()
        if tensor.data_type == TensorProto.FLOAT16 and count > 1 and len(tensor.int32_data) == (count + 1) // 2:
            tensor.int32_data[:] = np.array(tensor.int32_data, "<i4").view("<u2")[:count].tolist()
    if model.producer_name == "pytorch":
        _untie(model.graph)
    return model


def parse_model(model: ModelProto, outputs: Sequence[str] | None = None) -> tuple[Graph, dict[str, StoredTensor]]:
    """Parse the model, ignoring attributes that a node's operator does not define, because PopART allows them."""
    nodes = walk_protos(model.graph.node)
    hidden = [attr for node in nodes for attr in node.attribute if _is_extra_attribute(node, attr.name)]
    for attr in hidden:
        attr.name = f"__{attr.name}"
    try:
        graph, stored = parse(model, outputs, untie=False)  # `read_model` has already untied the weights.
    finally:
        for attr in hidden:
            attr.name = attr.name[2:]
    check_supported(graph)
    crop_transposed_convolutions_at_the_end(graph)
    return graph, stored


class Model:
    def __init__(
        self,
        proto: ModelProto,
        anchored: Sequence[ParsedId],
        loss: str | None,
        shapes: InputShapeInfo,
        patterns: Patterns,
        *,
        strided: bool,
    ) -> None:
        """Keep only the nodes needed for the `anchored` tensors, the loss, printing and batch norm statistics."""
        self.proto, self.loss = proto, loss
        effects = [node.output[0] for node in proto.graph.node if _has_side_effects(node)]
        self.graph, self.stored = parse_model(proto, [*(x.name for x in anchored), *filter(None, [loss]), *effects])
        if loss and patterns.SoftMaxGradDirect:
            self.graph = softmax_grad_direct(self.graph, {x.name for x in anchored if x.prefix == GRADIENT})
        for node in self.graph.walk():
            if (node.domain, node.op_type) == (DOMAIN, "GroupNormalization"):
                node.attributes["strided"] = int(strided)
        self.initializers = {tensor.name: self.stored[tensor.name].read() for tensor in proto.graph.initializer}
        self.constants = self._constants(self.graph, self.stored)
        self.inputs = {name: self._input_info(name, shapes) for name in self.graph.inputs}
        needed = {*self.graph.outputs, *(name for node in self.graph.nodes for name in node.reads)}
        self.streams = [name for name in self.inputs if name in needed]
        keys = [entry.key for entry in proto.metadata_props]
        self.broadcast = {key.removeprefix(BROADCAST) for key in keys if key.startswith(BROADCAST)}

        floats = [name for name, tensor in self.initializers.items() if tensor.is_floating_point()]
        self.statistics = find_statistics(self.graph, floats, lambda node: len(node.outputs) > 1)[0] if loss else []
        self.differentiable = tensors_with_gradient(self.graph, loss) if loss else set()
        # Each output of a batch norm has a gradient if one has. It is zero for those that the loss does not use.
        for node in self.graph.nodes:
            if node.op_type == "BatchNormalization" and not self.differentiable.isdisjoint(node.outputs):
                self.differentiable.update(filter(None, node.outputs))
        self.weights = [name for name in floats if name in self.differentiable and name not in self.statistics]
        self._infos: dict[str, TensorInfo] = {}
        self._infer_shapes(self.graph, self.constants)
        if loss and ((info := self.info(loss)).nelms() != 1 or not info.torch.is_floating_point):
            raise popart_exception(f"the loss {loss!r} must be a float scalar, but is {info}")

    def info(self, name: str) -> TensorInfo:
        if name not in self._infos:
            graph, stored = parse_model(self.proto, [name])
            self._infer_shapes(graph, self._constants(graph, stored))
        if name not in self._infos:
            raise popart_exception(f"{name!r} is a sequence or an empty optional, where a tensor is needed")
        return self._infos[name]

    def _constants(self, graph: Graph, stored: dict[str, StoredTensor]) -> dict[str, Static]:
        return {name: Static(stored[name].read()) for name in graph.captured if name not in self.initializers}

    def _infer_shapes(self, graph: Graph, constants: dict[str, Static]) -> None:
        def record(names: Iterable[str], interp: Interpreter) -> None:
            for name in filter(None, names):
                if not isinstance(interp.values[name], (list, type(None))):
                    shape, dtype = shape_and_dtype(interp.values[name])
                    self._infos[name] = TensorInfo(dtype, shape)

        def after(node: Node, interp: Interpreter) -> None:
            record(node.outputs, interp)
            position = INT32_OUTPUTS.get(node.op_type, len(node.outputs))
            for name in filter(None, node.outputs[position : position + 1]):
                self._infos[name] = TensorInfo("INT32", self._infos[name].shape())

        values: dict[str, Value] = {**constants, **{name: Static(tensor) for name, tensor in self.initializers.items()}}
        values |= {name: placeholder(info.shape(), info.torch) for name, info in self.inputs.items()}
        interp = ShapeInference(values, torch.device("cpu"), training=False, node_hook=after)
        record(values, interp)
        interp.run_nodes(graph, graph.nodes)

    def _input_info(self, name: str, shapes: InputShapeInfo) -> TensorInfo:
        declared = self.graph.declared[name].type.tensor_type
        sizes = [size.dim_value if size.HasField("dim_value") else -1 for size in declared.shape.dim]
        if declared.HasField("shape") and min(sizes, default=0) >= 0:
            return TensorInfo(dtype_of(declared.elem_type), sizes)
        if not shapes.has(name):
            raise popart_exception(f"the model lacks the shape of the input {name!r}; give it in an InputShapeInfo")
        info = shapes.get(name)
        agree = len(sizes) == info.rank() and all(a < 0 or a == b for a, b in zip(sizes, info.shape(), strict=True))
        if declared.elem_type not in (TensorProto.UNDEFINED, info.code) or (sizes and not agree):
            expected = f"{TensorProto.DataType.Name(declared.elem_type)} {sizes}".replace("-1", "?")
            raise popart_exception(f"the input {name!r} is {expected} in the model, but {info} in the InputShapeInfo")
        return info


def _untie(graph: GraphProto) -> None:
    """Give each parameter its own initializer. PyTorch's exporter replaces equal parameters by Identity nodes of one.

    An Identity whose output has a generated name, with a colon, really does share the weight, and is kept.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        copied = initializers.get("".join(node.input)) if node.op_type == "Identity" and node.output else None
        if copied is not None and ":" not in node.output[0]:
            graph.initializer.append(copied)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _is_extra_attribute(node: NodeProto, name: str) -> bool:
    versions = registry.OPERATORS.get((node.domain, node.op_type), ())
    return bool(versions) and not name.startswith("__") and not any(name in each.attributes for each in versions)


def _has_side_effects(node: NodeProto) -> bool:
    printing = any(inner.op_type == "PrintTensor" for inner in walk_protos([node]))
    return bool(node.output) and (printing or (node.op_type == "BatchNormalization" and len(node.output) > 1))
