"""The base of `Builder`, which adds nodes and names their outputs. `aiOnnx` and `aiGraphcore` work through it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper

from popart.attributes import Attributes, attribute
from popart.builder_shapes import BuilderShapes
from popart.errors import popart_exception
from popart.tensor_info import TensorInfo
from treadle.errors import did_you_mean


class GraphBuilder(Attributes):
    def _init_graph(self, model: ModelProto, graph: GraphProto, parent: "GraphBuilder | None") -> None:
        self._model, self._graph, self._parent = model, graph, parent
        self._producers = {name: node for node in graph.node for name in node.output}
        self._tensors = {*self._producers, *(x.name for x in graph.input), *(x.name for x in graph.initializer)}
        self._name_counts: dict[str, int] = parent._name_counts if parent else dict.fromkeys(_all_names(graph), 0)
        self._shapes: BuilderShapes = BuilderShapes(graph, model, parent._shapes if parent else None)
        self._from_parent: set[str] = set()
        self._scope_attributes, self._name_scopes = {}, []

    def _opset_version(self) -> int | None:
        return next((entry.version for entry in self._model.opset_import if entry.domain in ("", "ai.onnx")), None)

    def _import_domain(self, domain: str, version: int) -> None:
        if domain and all(entry.domain != domain for entry in self._model.opset_import):
            self._model.opset_import.add(domain=domain, version=version)

    def _unique_name(self, base: str) -> str:
        """Return a scoped name that is unused in all of the model's graphs."""
        name = base = self.getNameScope(base)
        while name in self._name_counts:
            self._name_counts[base] += 1
            name = f"{base}/{self._name_counts[base]}"
        self._name_counts[name] = 0
        return name

    def _require_tensor(self, name: str) -> str:
        if name not in self._tensors:
            if self._parent is None:
                raise popart_exception(
                    f"{name!r} is not a tensor of this graph{did_you_mean(str(name), self._tensors)}"
                )
            self._parent._require_tensor(name)
        return name

    def _add_input(self, name: object, info: TensorInfo | None = None) -> str:
        value = self._graph.input.add(name=self._unique_name(str(name) or "input"))
        if info is not None:
            value.type.CopyFrom(helper.make_tensor_type_proto(info.code, info.shape()))
        self._tensors.add(value.name)
        return value.name

    def _add_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        count: int,
        attributes: Mapping[str, Any],
        name: str = "",
        domain: str = "",
        kinds: Mapping[str, int] = {},
        stem: str = "",
    ) -> list[str]:
        """Add a node and return its `count` outputs, which are named after `stem`, or else after `op_type`."""
        node = NodeProto(op_type=op_type, input=[source and self._require_tensor(source) for source in inputs])
        for key, value in {**attributes, **self._scope_attributes}.items():
            if isinstance(value, GraphBuilder):
                value = self._subgraph_attribute(value, node, count)
            node.attribute.append(attribute(key, value, kinds.get(key)))
        if domain:
            node.domain = domain
            self._import_domain(domain, 1)
        node.output.extend(self._unique_name(f"{stem or op_type}:{index}") for index in range(count))
        if name:
            node.name = self.getNameScope(name)
            # Runtimes refuse duplicate node names, so append the first output's name, which is unique.
            if count and f"node {node.name}" in self._name_counts:
                node.name += f" ({node.output[0]})"
            self._name_counts[f"node {node.name}"] = 0
        self._graph.node.append(node)
        self._producers |= dict.fromkeys(node.output, self._graph.node[-1])
        self._tensors.update(node.output)
        return list(node.output)

    def _subgraph_attribute(self, body: "GraphBuilder", node: NodeProto, count: int) -> GraphProto:
        num_inputs = len(node.input)
        if node.op_type == "If":
            num_inputs = 0
        elif node.op_type == "Scan" and self._opset_version() == 8:
            num_inputs -= 1
        graph, num_outputs = body._as_subgraph(num_inputs), count + (node.op_type == "Loop")
        if (len(graph.input), len(graph.output)) != (num_inputs, num_outputs):
            raise popart_exception(
                f"this {node.op_type} needs a subgraph with {num_inputs} inputs and {num_outputs} outputs, "
                f"but {graph.name!r} has {len(graph.input)} and {len(graph.output)}"
            )
        if node.op_type in ("Loop", "Scan"):
            # ONNX's shape inference needs the body's input dtypes. Shapes stay unset, because they may differ there.
            for value, source in zip(graph.input[::-1], node.input[::-1], strict=False):
                if not value.HasField("type") and (info := self._shapes.find(source)) is not None:
                    value.type.tensor_type.elem_type = info.code
        for entry in body._model.opset_import:
            self._import_domain(entry.domain, entry.version)
        return graph

    def _cast_last_output(self, position: int, code: int) -> None:
        """Append a Cast of one output of the last node. The Cast's result takes over that output's name."""
        node = self._graph.node[-1]
        name, node.output[position] = node.output[position], self._unique_name(f"{node.op_type}:{position}:int64")
        cast = helper.make_node("Cast", [node.output[position]], [name], to=code, **self._scope_attributes)
        self._graph.node.append(cast)

    def _as_subgraph(self, num_inputs: int) -> GraphProto:
        """Return this graph as a node's body. Parent tensors beyond `num_inputs` are read from the outer scope."""
        graph = self._fill_in_types(copy.deepcopy(self._graph))
        # ONNX does not let a subgraph's initializer be an input as well.
        stored = {tensor.name for tensor in graph.initializer}
        for value in [value for value in graph.input if value.name in stored]:
            graph.input.remove(value)
        outer = [value for value in graph.input if value.name in self._from_parent]
        while outer and len(graph.input) > num_inputs:
            graph.input.remove(outer.pop())
        returnable = self._tensors | {value.name for value in graph.input}
        for value in graph.output:
            # Add an Identity for an outer tensor, which ONNX forbids as an output, or a repeat, which gets no type.
            if value.name not in returnable:
                outer_name, value.name = value.name, self._unique_name("Identity:0")
                graph.node.append(helper.make_node("Identity", [outer_name], [value.name]))
            returnable.discard(value.name)
        return graph

    def _fill_in_types(self, graph: GraphProto) -> GraphProto:
        for value in (*graph.input, *graph.output):
            if not value.HasField("type") and (kind := self._shapes.type_of(value.name)) is not None:
                value.type.CopyFrom(kind)
        return graph


def _all_names(graph: GraphProto) -> list[str]:
    names = [value.name for values in (graph.input, graph.initializer) for value in values]
    for node in graph.node:
        names += [*node.output, f"node {node.name}"]
        names += [name for attr in node.attribute if attr.HasField("g") for name in _all_names(attr.g)]
    return names
