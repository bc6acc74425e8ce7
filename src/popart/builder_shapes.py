"""The shapes and types of a builder's tensors, inferred lazily, one node at a time."""

import copy
import math
from collections import ChainMap

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, ValueInfoProto, helper

from popart.errors import as_popart_errors, popart_exception
from popart.interpreter import ShapeInference, as_placeholder, placeholder
from popart.model import defaultAiOnnxOpset, parse_model
from popart.tensor_info import TensorInfo
from treadle.errors import InputError
from treadle.onnx.graph import walk_protos
from treadle.onnx.tensors import DTYPES, decode, dtype_of
from treadle.onnx.values import Static, Value, shape_and_dtype

_MAX_STATIC_SIZE = 1024
"""Initializers with up to this many elements keep their values for inference, because a shape may depend on them."""


class BuilderShapes:
    def __init__(self, graph: GraphProto, model: ModelProto, outer: "BuilderShapes | None") -> None:
        self._graph, self._model, self._outer = graph, model, outer
        self._values: ChainMap[str, Value] = outer._values.new_child() if outer else ChainMap()
        self._failures: ChainMap[str, str] = outer._failures.new_child() if outer else ChainMap()
        self._inputs = self._initializers = self._nodes = 0
        self._inferred: dict[str, TypeProto] | None = None

    def find(self, name: str) -> TensorInfo | None:
        self._infer_new_nodes()
        return self._lookup(name)

    def find_declared(self, name: str) -> TensorInfo | None:
        """Like `find`, but infer no new nodes: only inputs, initializers and earlier results are found."""
        self._read_declarations()
        return self._lookup(name)

    def info(self, name: str) -> TensorInfo:
        """Return a tensor's type and shape, with 0 for a symbolic size. Raise if the shape is unknown."""
        if (found := self.find(name)) is not None:
            return found
        if (kind := self.type_of(name)) is not None and (declared := kind.tensor_type).HasField("shape"):
            return TensorInfo(DTYPES[declared.elem_type], [size.dim_value for size in declared.shape.dim])
        cause = self._failures.get(name, "it has no declaration")
        raise popart_exception(f"the shape of {name!r} is not known: {cause}")

    def type_of(self, name: str) -> TypeProto | None:
        """Return a tensor's ONNX type. If `find` fails, as with symbolic sizes, try ONNX's shape inference."""
        if (found := self.find(name)) is not None:
            return helper.make_tensor_type_proto(found.code, found.shape())
        if self._outer is not None:
            return None
        if self._inferred is None:
            graph = onnx.shape_inference.infer_shapes(self._model).graph
            values = (*graph.input, *graph.value_info, *graph.output)
            self._inferred = {value.name: copy.deepcopy(value.type) for value in values if value.HasField("type")}
        return self._inferred.get(name)

    def _lookup(self, name: str) -> TensorInfo | None:
        if self._values.get(name) is None or isinstance(self._values[name], list):
            return None
        shape, dtype = shape_and_dtype(self._values[name])
        return TensorInfo(dtype, shape)

    def _infer_new_nodes(self) -> None:
        if self._outer is not None:
            self._outer._infer_new_nodes()
        self._read_declarations()
        for node in self._graph.node[self._nodes :]:
            self._infer_shapes(node)
            self._nodes, self._inferred = self._nodes + 1, None

    def _read_declarations(self) -> None:
        graph = self._graph
        with as_popart_errors():
            for tensor in graph.initializer[self._initializers :]:
                small, dtype = math.prod(tensor.dims) <= _MAX_STATIC_SIZE, dtype_of(tensor.data_type)
                self._values[tensor.name] = Static(decode(tensor)) if small else placeholder(tensor.dims, dtype)
            for value in graph.input[self._inputs :]:
                declared, self._inferred = value.type.tensor_type, None
                sizes = [size.dim_value if size.HasField("dim_value") else -1 for size in declared.shape.dim]
                if declared.HasField("shape") and min(sizes, default=0) >= 0:
                    self._values.maps[0].setdefault(value.name, placeholder(sizes, dtype_of(declared.elem_type)))
        self._inputs, self._initializers = len(graph.input), len(graph.initializer)

    def _infer_shapes(self, node: NodeProto) -> None:
        """Infer a node's outputs. Only record errors, because PopART accepts a bad node until session creation."""
        if unknown := [name for name in node.input if name and name not in self._values]:
            cause = self._failures.get(unknown[0], f"that of {unknown[0]!r} is not declared")
            self._failures.update(dict.fromkeys(node.output, cause))
            return
        read = [name for inner in walk_protos([node]) for name in inner.input]
        read += [value.name for inner in walk_protos([node]) for a in inner.attribute for value in a.g.output]
        reads = [name for name in dict.fromkeys(read) if name in self._values]
        inputs = [ValueInfoProto(name=name) for name in reads]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        # The model's opset imports come last, so that they override the default.
        opsets = [helper.make_opsetid("", defaultAiOnnxOpset), *self._model.opset_import]
        one_node_model = ModelProto(graph=helper.make_graph([node], "", inputs, outputs), opset_import=opsets)
        one_node_model.functions.extend(self._model.functions)
        try:
            graph, stored = parse_model(one_node_model)
            interp = ShapeInference({name: Static(entry.read()) for name, entry in stored.items()}, torch.device("cpu"))
            results = interp.call(graph, [self._values[name] for name in reads])
            self._values.update(zip(filter(None, node.output), map(as_placeholder, results), strict=True))
        except InputError as error:
            self._failures.update(dict.fromkeys(node.output, str(error)))
