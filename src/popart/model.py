"""A session's model: the part of the graph that it runs, and the form and role of each tensor."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from popart.errors import popart_exception, translated
from popart.kernels import DOMAIN
from popart.running import Rehearsal, stand_in
from popart.tensor_info import InputShapeInfo, TensorInfo
from treadle.onnx import files, registry
from treadle.onnx.graph import Graph, Node
from treadle.onnx.parse import check_supported, parse
from treadle.onnx.run import Run
from treadle.onnx.tensors import Stored, dtype_of
from treadle.onnx.values import Known, Value, form_of
from treadle.onnx.weights import find_statistics, reaching

log = logging.getLogger("treadle")
defaultAiOnnxOpset = 10
# ONNX gives these indices as INT64, and PopART as INT32.
INT32_OUTPUTS = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}
BROADCAST = "popart.broadcast:"
"""Starts the metadata key of an input that all replicas share."""


def read_model(source: files.Source) -> ModelProto:
    with translated():
        model = files.read(source).model
    for tensor in model.graph.initializer:
        # Graphcore's files have two FLOAT16 values in each entry, where ONNX has one.
        count = torch.Size(tensor.dims).numel()
        if tensor.data_type == TensorProto.FLOAT16 and count > 1 and len(tensor.int32_data) == (count + 1) // 2:
            tensor.int32_data[:] = np.array(tensor.int32_data, "<i4").view("<u2")[:count].tolist()
    if model.producer_name == "pytorch":
        _untie(model.graph)
    return model


def parse_model(model: ModelProto, outputs: Sequence[str] | None = None) -> tuple[Graph, dict[str, Stored]]:
    """PopART lets a node carry attributes that its operator does not have, so those are hidden meanwhile."""
    own = [found for node in _all_nodes(model.graph.node) for found in node.attribute if _is_note(node, found.name)]
    for found in own:
        found.name = f"__{found.name}"
    try:
        graph, stored = parse(model, outputs, untie=False)  # `read_model` has done that in the proto.
    finally:
        for found in own:
            found.name = found.name[2:]
    check_supported(graph)
    return graph, stored


class Model:
    def __init__(
        self, proto: ModelProto, wanted: Sequence[str], loss: str | None, shapes: InputShapeInfo, *, strided: bool
    ) -> None:
        """`wanted` are the tensors to compute, besides the loss and what the graph prints or updates."""
        self.proto, self.loss = proto, loss
        effects = [node.output[0] for node in proto.graph.node if _has_effects(node)]
        self.graph, self.stored = parse_model(proto, [*wanted, *filter(None, [loss]), *effects])
        for node in self.graph.walk():
            if (node.domain, node.op_type) == (DOMAIN, "GroupNormalization"):
                node.attributes["strided"] = int(strided)
        self.initial = {tensor.name: self.stored[tensor.name].read() for tensor in proto.graph.initializer}
        self.constants = {
            name: Known(self.stored[name].read()) for name in self.graph.captured if name not in self.initial
        }
        self.inputs = {name: self._input_info(name, shapes) for name in self.graph.inputs}
        needed = {*self.graph.outputs, *(name for node in self.graph.nodes for name in node.reads)}
        self.streams = [name for name in self.inputs if name in needed]
        self.broadcast = {
            entry.key.removeprefix(BROADCAST) for entry in proto.metadata_props if entry.key.startswith(BROADCAST)
        }

        floats = [name for name, tensor in self.initial.items() if tensor.is_floating_point()]
        self.statistics = find_statistics(self.graph, floats, lambda node: len(node.outputs) > 1)[0] if loss else []
        self.differentiable: Collection[str] = reaching(self.graph, loss) if loss else ()
        self.weights = [name for name in floats if name in self.differentiable and name not in self.statistics]
        for name, constant in self.constants.items():
            if name in self.differentiable and constant.tensor.is_floating_point() and not self.stored[name].in_node:
                log.warning("%r belongs to a subgraph, so it is not trained; add it to the main graph", name)
        self._infos: dict[str, TensorInfo] = {}
        self._rehearse(self.graph, self.constants)
        if loss and ((info := self.info(loss)).nelms() != 1 or not info.torch.is_floating_point):
            raise popart_exception(f"the loss {loss!r} must be a float scalar, but is {info}")

    def info(self, name: str) -> TensorInfo:
        if name not in self._infos:
            graph, stored = parse_model(self.proto, [name])
            self._rehearse(graph, {key: Known(stored[key].read()) for key in graph.captured if key not in self.initial})
        if name not in self._infos:
            raise popart_exception(f"{name!r} is a sequence or an empty optional, where a tensor is needed")
        return self._infos[name]

    def _rehearse(self, graph: Graph, constants: dict[str, Known]) -> None:
        def note(names: Iterable[str], run: Run) -> None:
            for name in filter(None, names):
                if not isinstance(run.values[name], (list, type(None))):
                    shape, dtype = form_of(run.values[name])
                    self._infos[name] = TensorInfo(dtype, shape)

        def after(node: Node, run: Run) -> None:
            note(node.outputs, run)
            position = INT32_OUTPUTS.get(node.op_type, len(node.outputs))
            for name in filter(None, node.outputs[position : position + 1]):
                self._infos[name] = TensorInfo("INT32", self._infos[name].shape())

        values: dict[str, Value] = {**constants, **{name: Known(tensor) for name, tensor in self.initial.items()}}
        values |= {name: stand_in(info.shape(), info.torch) for name, info in self.inputs.items()}
        run = Rehearsal(values, torch.device("cpu"), training=False, observe=after)
        note(values, run)
        run.advance(graph, graph.nodes)

    def _input_info(self, name: str, shapes: InputShapeInfo) -> TensorInfo:
        declared = self.graph.declared[name].type.tensor_type
        sizes = [size.dim_value if size.HasField("dim_value") else -1 for size in declared.shape.dim]
        if declared.HasField("shape") and min(sizes, default=0) >= 0:
            return TensorInfo(dtype_of(declared.elem_type), sizes)
        if not shapes.has(name):
            raise popart_exception(
                f"the model does not fix the shape of the input {name!r}; give it in an InputShapeInfo"
            )
        info = shapes.get(name)
        agree = len(sizes) == info.rank() and all(a < 0 or a == b for a, b in zip(sizes, info.shape(), strict=True))
        if declared.elem_type not in (TensorProto.UNDEFINED, info.code) or (sizes and not agree):
            expected = f"{TensorProto.DataType.Name(declared.elem_type)} {sizes}".replace("-1", "?")
            raise popart_exception(f"the input {name!r} is {expected} in the model, but {info} in the InputShapeInfo")
        return info


def _untie(graph: GraphProto) -> None:
    """PyTorch's exporter keeps one of several equal parameters, and makes the others Identity nodes. Undo that.

    An Identity with a name made up by the exporter or by a builder is a true use of a shared weight.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for place, node in reversed(list(enumerate(graph.node))):
        copied = initializers.get("".join(node.input)) if node.op_type == "Identity" and node.output else None
        if copied is not None and ":" not in node.output[0]:
            graph.initializer.append(copied)
            graph.initializer[-1].name = node.output[0]
            del graph.node[place]


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        yield from _all_nodes(inner for found in node.attribute for inner in found.g.node)


def _is_note(node: NodeProto, name: str) -> bool:
    operator = registry.find(node.domain, node.op_type, onnx.defs.onnx_opset_version())
    forms = registry.OPERATORS.get((node.domain, node.op_type), ())
    return operator is not None and not name.startswith("__") and not any(name in form.attributes for form in forms)


def _has_effects(node: NodeProto) -> bool:
    printing = any(inner.op_type == "PrintTensor" for inner in _all_nodes([node]))
    return bool(node.output) and (printing or (node.op_type == "BatchNormalization" and len(node.output) > 1))
