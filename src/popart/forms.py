"""The shapes and types of a builder's tensors, worked out when they are first asked for."""

import copy
import math
from collections import ChainMap
from collections.abc import Iterator

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, ValueInfoProto, helper

from popart.errors import popart_exception, translated
from popart.model import defaultAiOnnxOpset, parse_model
from popart.running import Rehearsal, lightened, stand_in
from popart.tensor_info import TensorInfo
from treadle.errors import InputError
from treadle.onnx.tensors import DTYPES, decode, dtype_of
from treadle.onnx.values import Known, Value, form_of

_MOST_KNOWN = 1024
"""Elements in an initializer whose values may decide a shape."""


class Forms:
    def __init__(self, graph: GraphProto, model: ModelProto, outer: "Forms | None") -> None:
        self._graph, self._model, self._outer = graph, model, outer
        self._values: ChainMap[str, Value] = outer._values.new_child() if outer else ChainMap()
        self._causes: ChainMap[str, str] = outer._causes.new_child() if outer else ChainMap()
        self._inputs = self._initializers = self._nodes = 0
        self._inferred: dict[str, TypeProto] | None = None

    def find(self, name: str) -> TensorInfo | None:
        self._catch_up()
        return self._found(name)

    def at_hand(self, name: str) -> TensorInfo | None:
        """Like `find`, but it runs no node."""
        self._read_declarations()
        return self._found(name)

    def info(self, name: str) -> TensorInfo:
        """A size that the model leaves symbolic reads 0."""
        if (found := self.find(name)) is not None:
            return found
        if (kind := self.type_of(name)) is not None and (declared := kind.tensor_type).HasField("shape"):
            return TensorInfo(DTYPES[declared.elem_type], [size.dim_value for size in declared.shape.dim])
        raise popart_exception(f"the shape of {name!r} is not known: {self._causes.get(name, 'it has no declaration')}")

    def type_of(self, name: str) -> TypeProto | None:
        """ONNX's inference takes over where the sizes are symbolic."""
        if (found := self.find(name)) is not None:
            return helper.make_tensor_type_proto(found.code, found.shape())
        if self._outer is not None:
            return None
        if self._inferred is None:
            graph = onnx.shape_inference.infer_shapes(self._model).graph
            values = (*graph.input, *graph.value_info, *graph.output)
            self._inferred = {value.name: copy.deepcopy(value.type) for value in values if value.HasField("type")}
        return self._inferred.get(name)

    def _found(self, name: str) -> TensorInfo | None:
        if self._values.get(name) is None or isinstance(self._values[name], list):
            return None
        shape, dtype = form_of(self._values[name])
        return TensorInfo(dtype, shape)

    def _catch_up(self) -> None:
        if self._outer is not None:
            self._outer._catch_up()
        self._read_declarations()
        for node in self._graph.node[self._nodes :]:
            self._rehearse(node)
            self._nodes, self._inferred = self._nodes + 1, None

    def _read_declarations(self) -> None:
        graph = self._graph
        with translated():
            for tensor in graph.initializer[self._initializers :]:
                small, dtype = math.prod(tensor.dims) <= _MOST_KNOWN, dtype_of(tensor.data_type)
                self._values[tensor.name] = Known(decode(tensor)) if small else stand_in(tensor.dims, dtype)
            for value in graph.input[self._inputs :]:
                declared, self._inferred = value.type.tensor_type, None
                sizes = [size.dim_value if size.HasField("dim_value") else -1 for size in declared.shape.dim]
                if declared.HasField("shape") and min(sizes, default=0) >= 0:
                    self._values.maps[0].setdefault(value.name, stand_in(sizes, dtype_of(declared.elem_type)))
        self._inputs, self._initializers = len(graph.input), len(graph.initializer)

    def _rehearse(self, node: NodeProto) -> None:
        """A node that cannot run is an error when a session is made, as in PopART."""
        if unknown := [name for name in node.input if name and name not in self._values]:
            cause = self._causes.get(unknown[0], f"that of {unknown[0]!r} is not declared")
            self._causes.update(dict.fromkeys(node.output, cause))
            return
        reads = [name for name in dict.fromkeys(_names_read(node)) if name in self._values]
        inputs = [ValueInfoProto(name=name) for name in reads]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        # The model's own imports come last, so that they win.
        opsets = [helper.make_opsetid("", defaultAiOnnxOpset), *self._model.opset_import]
        alone = ModelProto(graph=helper.make_graph([node], "", inputs, outputs), opset_import=opsets)
        alone.functions.extend(self._model.functions)
        try:
            graph, stored = parse_model(alone)
            run = Rehearsal({name: Known(place.read()) for name, place in stored.items()}, torch.device("cpu"))
            results = run.call(graph, [self._values[name] for name in reads])
            self._values.update(zip(filter(None, node.output), map(lightened, results), strict=True))
        except InputError as error:
            self._causes.update(dict.fromkeys(node.output, str(error)))


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (value.name for value in attribute.g.output)
        for inner in attribute.g.node:
            yield from _names_read(inner)
