"""The shapes and types of a builder's tensors, worked out when they are first asked for."""

from collections import ChainMap
from collections.abc import Iterator

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper

from popart.errors import popart_exception
from popart.model import parse_model
from popart.running import Rehearsal, lightened, stand_in
from popart.tensor_info import TensorInfo
from treadle.errors import InputError
from treadle.onnx.tensors import DTYPES, decode
from treadle.onnx.values import Known, Value, form_of

_MOST_KNOWN = 1024
"""Elements in an initializer whose values may decide a shape."""


class Forms:
    def __init__(self, graph: GraphProto, model: ModelProto, outer: "Forms | None") -> None:
        self._graph, self._model, self._outer = graph, model, outer
        self._values: ChainMap[str, Value] = outer._values.new_child() if outer else ChainMap()
        self._causes: ChainMap[str, str] = outer._causes.new_child() if outer else ChainMap()
        self._inputs = self._initializers = self._nodes = 0

    def find(self, name: str) -> TensorInfo | None:
        self._catch_up()
        if name not in self._values or isinstance(self._values[name], list):
            return None
        shape, dtype = form_of(self._values[name])
        return TensorInfo(dtype, shape)

    def info(self, name: str) -> TensorInfo:
        """A size that the model leaves symbolic reads 0."""
        if (found := self.find(name)) is not None:
            return found
        if self._outer is None:
            graph = onnx.shape_inference.infer_shapes(self._model).graph
            for value in (*graph.input, *graph.value_info, *graph.output):
                if value.name == name and (declared := value.type.tensor_type).HasField("shape"):
                    return TensorInfo(DTYPES[declared.elem_type], [size.dim_value for size in declared.shape.dim])
        raise popart_exception(f"the shape of {name!r} is not known: {self._causes.get(name, 'it has no declaration')}")

    def _catch_up(self) -> None:
        if self._outer is not None:
            self._outer._catch_up()
        graph = self._graph
        for tensor in graph.initializer[self._initializers :]:
            small = torch.Size(tensor.dims).numel() <= _MOST_KNOWN
            self._values[tensor.name] = (
                Known(decode(tensor)) if small else stand_in(tensor.dims, DTYPES[tensor.data_type])
            )
        for value in graph.input[self._inputs :]:
            declared = value.type.tensor_type
            static = declared.HasField("shape") and all(size.HasField("dim_value") for size in declared.shape.dim)
            if (
                static
                and value.name not in self._values.maps[0]
                and min((d.dim_value for d in declared.shape.dim), default=0) >= 0
            ):
                self._values[value.name] = stand_in(
                    [size.dim_value for size in declared.shape.dim], DTYPES[declared.elem_type]
                )
        for node in graph.node[self._nodes :]:
            self._rehearse(node)
        self._inputs, self._initializers, self._nodes = len(graph.input), len(graph.initializer), len(graph.node)

    def _rehearse(self, node: NodeProto) -> None:
        """A node that cannot run is an error when a session is made, as in PopART."""
        if unknown := [name for name in node.input if name and name not in self._values]:
            cause = self._causes.get(unknown[0], f"that of {unknown[0]!r} is not declared")
            self._causes.update(dict.fromkeys(node.output, cause))
            return
        reads = [name for name in dict.fromkeys(_names_read(node)) if name in self._values]
        sides = [[helper.make_empty_tensor_value_info(name) for name in side if name] for side in (reads, node.output)]
        alone = ModelProto(
            graph=helper.make_graph([node], "", sides[0], sides[1]), opset_import=self._model.opset_import
        )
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
