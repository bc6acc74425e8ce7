"""The base of `Builder`, which adds nodes and names their outputs. `aiOnnx` and `aiGraphcore` work through it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper

from popart.attributes import Attributes, attribute
from popart.errors import popart_exception
from popart.forms import Forms
from popart.tensor_info import TensorInfo
from treadle.errors import nearest


class GraphBuilder(Attributes):
    def _begin(self, model: ModelProto, graph: GraphProto, parent: "GraphBuilder | None") -> None:
        self._model, self._graph, self._parent = model, graph, parent
        self._makers = {name: node for node in graph.node for name in node.output}
        self._tensors = {*self._makers, *(x.name for x in graph.input), *(x.name for x in graph.initializer)}
        self._uses: dict[str, int] = parent._uses if parent else dict.fromkeys(_all_names(graph), 0)
        self._forms: Forms = Forms(graph, model, parent._forms if parent else None)
        self._from_parent: set[str] = set()
        self._scoped, self._names = {}, []

    def _locked(self) -> int | None:
        return next((entry.version for entry in self._model.opset_import if entry.domain in ("", "ai.onnx")), None)

    def _import(self, domain: str, version: int) -> None:
        if domain and all(entry.domain != domain for entry in self._model.opset_import):
            self._model.opset_import.add(domain=domain, version=version)

    def _fresh(self, base: str) -> str:
        """A name is unique among a model's graphs."""
        name = base = self.getNameScope(base)
        while name in self._uses:
            self._uses[base] += 1
            name = f"{base}/{self._uses[base]}"
        self._uses[name] = 0
        return name

    def _check(self, name: str) -> str:
        if name not in self._tensors:
            if self._parent is None:
                raise popart_exception(f"{name!r} is not a tensor of this graph{nearest(str(name), self._tensors)}")
            self._parent._check(name)
        return name

    def _add_input(self, name: object, info: TensorInfo | None = None) -> str:
        value = self._graph.input.add(name=self._fresh(str(name) or "input"))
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
        """The outputs are named after `stem`, or else after the type."""
        node = NodeProto(op_type=op_type, input=[source and self._check(source) for source in inputs])
        for key, value in {**attributes, **self._scoped}.items():
            if isinstance(value, GraphBuilder):
                value = self._embedded(value, node, count)
            node.attribute.append(attribute(key, value, kinds.get(key)))
        if domain:
            node.domain = domain
            self._import(domain, 1)
        node.output.extend(self._fresh(f"{stem or op_type}:{index}") for index in range(count))
        if name:
            node.name = self.getNameScope(name)
            # Runtimes refuse two nodes of one name, and the first output's is unique.
            if count and f"node {node.name}" in self._uses:
                node.name += f" ({node.output[0]})"
            self._uses[f"node {node.name}"] = 0
        self._graph.node.append(node)
        self._makers |= dict.fromkeys(node.output, self._graph.node[-1])
        self._tensors.update(node.output)
        return list(node.output)

    def _embedded(self, body: "GraphBuilder", node: NodeProto, count: int) -> GraphProto:
        passed = len(node.input)
        if node.op_type == "If":
            passed = 0
        elif node.op_type == "Scan" and self._locked() == 8:
            passed -= 1
        graph, returned = body._as_subgraph(passed), count + (node.op_type == "Loop")
        if (len(graph.input), len(graph.output)) != (passed, returned):
            raise popart_exception(
                f"this {node.op_type} needs a subgraph with {passed} inputs and {returned} outputs, "
                f"but {graph.name!r} has {len(graph.input)} and {len(graph.output)}"
            )
        if node.op_type in ("Loop", "Scan"):
            # ONNX's inference needs a body's element types. The shapes may differ from those passed.
            for value, source in zip(graph.input[::-1], node.input[::-1], strict=False):
                if not value.HasField("type") and (info := self._forms.find(source)) is not None:
                    value.type.tensor_type.elem_type = info.code
        for entry in body._model.opset_import:
            self._import(entry.domain, entry.version)
        return graph

    def _cast_last(self, position: int, code: int) -> None:
        """Give an output of the newest node another type, in a way that keeps its name and the model valid."""
        node = self._graph.node[-1]
        name, node.output[position] = node.output[position], self._fresh(f"{node.op_type}:{position}:int64")
        self._graph.node.append(helper.make_node("Cast", [node.output[position]], [name], to=code, **self._scoped))

    def _as_subgraph(self, passed: int) -> GraphProto:
        """A tensor of the parent's that the node does not pass is in scope anyway."""
        graph = self._typed(copy.deepcopy(self._graph))
        # ONNX does not let a subgraph's initializer be an input as well.
        stored = {tensor.name for tensor in graph.initializer}
        for value in [value for value in graph.input if value.name in stored]:
            graph.input.remove(value)
        outer = [value for value in graph.input if value.name in self._from_parent]
        while outer and len(graph.input) > passed:
            graph.input.remove(outer.pop())
        returnable = self._tensors | {value.name for value in graph.input}
        for value in graph.output:
            # ONNX does not let a subgraph return an outer tensor as it is, and infers no type for one returned twice.
            if value.name not in returnable:
                graph.node.append(helper.make_node("Identity", [value.name], [copied := self._fresh("Identity:0")]))
                value.name = copied
            returnable.discard(value.name)
        return graph

    def _typed(self, graph: GraphProto) -> GraphProto:
        for value in (*graph.input, *graph.output):
            if not value.HasField("type") and (kind := self._forms.type_of(value.name)) is not None:
                value.type.CopyFrom(kind)
        return graph


def _all_names(graph: GraphProto) -> list[str]:
    names = [value.name for values in (graph.input, graph.initializer) for value in values]
    for node in graph.node:
        names += [*node.output, f"node {node.name}"]
        names += [name for found in node.attribute if found.HasField("g") for name in _all_names(found.g)]
    return names
