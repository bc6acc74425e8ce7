"""Turns protos into a `Graph`: inlines local functions, finds each node's operator and collects the stored tensors."""

import copy
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, helper

from treadle.errors import InputError, UnsupportedError, did_you_mean
from treadle.onnx import registry
from treadle.onnx.graph import Graph, Node
from treadle.onnx.operator_lookup import bind_operator
from treadle.onnx.tensors import CODES, StoredTensor
from treadle.onnx.values import Static, Value, outside_trace, shape_and_dtype

MAX_NODES = 1_000_000
MAX_DEPTH = 64
"""The nesting limit for subgraphs and function calls. It also stops a function that calls itself."""


def parse(
    model: ModelProto, outputs: Sequence[str] | None = None, *, untie: bool = True
) -> tuple[Graph, dict[str, StoredTensor]]:
    """Return the part of the graph that `outputs` need, and all stored tensors. No tensor's data is read.

    With `untie`, equal weights that PyTorch's exporter merged become separate stored tensors again.
    """
    parser = _Parser(model.functions, untie=untie and model.producer_name == "pytorch")
    graph = parser.graph(model.graph, _Scope(_opsets(model.opset_import)), outputs)
    return graph, parser.stored


def check_supported(graph: Graph) -> None:
    """Raise one error that lists every node that cannot run."""
    labels: dict[str, list[str]] = {}
    for node in graph.walk():
        if node.unsupported is not None:
            what = f"{node.op_type} (domain {node.domain or 'ai.onnx'}, opset {node.opset}){node.unsupported}"
            labels.setdefault(what, []).append(repr(node.label))
    if labels:
        more = {what: f" and {len(names) - 5} more" if len(names) > 5 else "" for what, names in labels.items()}
        listed = "; ".join(f"{what} at {', '.join(names[:5])}{more[what]}" for what, names in labels.items())
        raise UnsupportedError(f"the model has unsupported operators: {listed}")


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    names: MutableMapping[str, str] = field(default_factory=dict)
    """Maps names in the file to the unique names in the `Graph`."""
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Inside a function body, the attributes of the calling node."""
    prefix: str = ""
    depth: int = 0

    def lookup(self, name: str, reader: str) -> str:
        if name and name not in self.names:
            raise InputError(f"{reader} {name!r}, which is not a tensor of the graph{did_you_mean(name, self.names)}")
        return name and self.names[name]

    def attributes_of(self, node: NodeProto) -> dict[str, AttributeProto]:
        found = {a.name: self.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        return {name: value for name, value in found.items() if value is not None and not name.startswith("__")}


class _Parser:
    def __init__(self, functions: Iterable[FunctionProto] = (), *, untie: bool = False) -> None:
        self.stored: dict[str, StoredTensor] = {}
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._untie = untie
        self._name_counts: dict[str, int] = {}
        # Keyed by the proto's id, so that all calls of a function share the tensors in its body.
        self._seen: dict[int, tuple[object, str]] = {}
        self._node_counts: dict[int, int] = {}

    def graph(
        self,
        proto: GraphProto,
        outer: _Scope,
        outputs: Sequence[str] | None = None,
        arguments: Sequence[str] | None = None,
    ) -> Graph:
        """Parse a graph. To inline it, pass the outer values that replace its inputs as `arguments`."""
        if outer.depth == 0 and self._count_nodes(proto.node, 0) > MAX_NODES:
            raise InputError(f"the model has more than {MAX_NODES:,} nodes, with its functions inlined")
        tensors = [*proto.initializer, *(sparse.values for sparse in proto.sparse_initializer)]
        _check_text(part.name for parts in (proto.input, proto.output, tensors) for part in parts)
        local: dict[str, str] = {}
        scope = replace(outer, names=ChainMap(local, outer.names), depth=outer.depth + 1)
        for tensor in proto.initializer:
            if tensor.name in local:
                raise InputError(f"the tensor {tensor.name!r} is defined twice")
            local[tensor.name] = self._store(tensor, StoredTensor(scope.prefix + tensor.name, tensor))
        for sparse in proto.sparse_initializer:
            local[sparse.values.name] = self._store(sparse, StoredTensor(scope.prefix + sparse.values.name, sparse))
        inputs = [value.name for value in proto.input if value.name not in local]
        if arguments is not None and len(arguments) != len(inputs):
            raise InputError(f"a call passes {len(arguments)} inputs, but subgraph {proto.name!r} takes {len(inputs)}")
        local |= zip(inputs, arguments or [self._unique_name(scope.prefix + name) for name in inputs], strict=True)
        nodes = self._nodes(proto.node, scope, local)
        reader = "the graph returns" if outputs is None else "outputs names"
        names = [value.name for value in proto.output] if outputs is None else outputs
        results = [scope.lookup(name, reader) for name in names]
        if not all(results):
            raise InputError(f"{reader} a tensor with no name")
        # Copy the declarations, because a reference to any part of a proto keeps the whole proto in memory.
        infos = [value for value in (*proto.input, *proto.output) if value.name in scope.names]
        declared = {scope.names[value.name]: copy.deepcopy(value) for value in infos}
        return Graph.of([local[name] for name in inputs], results, nodes, declared)

    def body(self, function: FunctionProto, call: Node, attrs: Mapping[str, AttributeProto], at: _Scope) -> list[Node]:
        """Return the function's nodes, inlined in place of `call`."""
        _check_text([*function.input, *function.output])
        local = dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))
        attributes = {default.name: default for default in function.attribute_proto} | dict(attrs)
        opsets = {**at.opsets, **_opsets(function.opset_import)}
        scope = _Scope(opsets, local, attributes, f"{call.label}/", at.depth + 1)
        nodes = self._nodes(function.node, scope, local)
        used = zip(function.output, call.outputs, strict=False)
        results = [outer and scope.lookup(inner, f"function {function.name} returns") for inner, outer in used]
        return _inlined(call, nodes, results)

    def _count_nodes(self, nodes: Iterable[NodeProto], depth: int) -> int:
        """Count the nodes without inlining them, since nested calls can grow exponentially."""
        if depth > MAX_DEPTH:
            raise InputError(f"functions and subgraphs nest more than {MAX_DEPTH} deep, or a function calls itself")
        size = 0
        for node in nodes:
            size += 1 + sum(self._count_nodes(a.g.node, depth + 1) for a in node.attribute if a.type == a.GRAPH)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                if id(function) not in self._node_counts:
                    self._node_counts[id(function)] = self._count_nodes(function.node, depth + 1)
                size += self._node_counts[id(function)]
        return size

    def _nodes(self, protos: Sequence[NodeProto], scope: _Scope, local: dict[str, str]) -> list[Node]:
        computed = []
        for proto in protos:
            _check_text([proto.name, proto.op_type, proto.domain, *proto.input, *proto.output])
            _check_text(attribute.name for attribute in proto.attribute)
            stored = self._as_stored(proto, scope)
            for name in filter(None, proto.output):
                if name in local:
                    raise InputError(f"the tensor {name!r} is defined twice")
                local[name] = stored or self._unique_name(scope.prefix + name)
            computed += [] if stored else [proto]
        return [node for proto in computed for node in self._node(proto, scope)]

    def _as_stored(self, proto: NodeProto, scope: _Scope) -> str | None:
        if _domain(proto.domain) or len(proto.output) != 1:
            return None
        name = scope.prefix + proto.output[0]
        if proto.op_type == "Constant":
            if len(values := list(scope.attributes_of(proto).values())) != 1:
                raise InputError(f"the Constant node of {name!r} has {len(values)} values, and needs one")
            return self._store(values[0], StoredTensor.of_constant(name, values[0]))
        # PyTorch's exporter replaces equal weights by Identity nodes of one; give each its own tensor again. An output
        # named "onnx::..." stays tied, because it is no parameter: constant folding copied it from a shared weight.
        if proto.op_type == "Identity" and self._untie and scope.depth == 1 and not name.startswith("onnx::"):
            source = self.stored.get("".join(proto.input))
            if source and source.writable and not source.is_constant_node and not source.tied_by:
                return self._store(proto, StoredTensor(name, source.proto, tied_by=proto))
        return None

    def _node(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        domain, name = _domain(proto.domain), proto.name and scope.prefix + proto.name
        outputs = [output and scope.names[output] for output in proto.output]
        while outputs and not outputs[-1]:
            outputs.pop()
        node = Node(name, proto.op_type, domain, scope.opsets.get(domain, 0), [], outputs)
        node.inputs = [scope.lookup(source, f"{node} reads") for source in proto.input]
        node.annotations = {a.name: a.i for a in proto.attribute if a.name.startswith("__") and a.type == a.INT}
        attrs = scope.attributes_of(proto)
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self.body(function, node, attrs, scope)
        if (callee := attrs.get(registry.CALLS.get((domain, proto.op_type), ""))) is not None:
            inner = self.graph(callee.g, scope, arguments=node.inputs)
            return _inlined(node, inner.nodes, inner.outputs)
        node.attributes = {key: self.graph(a.g, scope) for key, a in attrs.items() if a.type == a.GRAPH}
        try:
            bind_operator(node, attrs, _Expansion)
        except UnsupportedError as error:
            node.unsupported = f", where {error}," if error.args else ""
        return [node]

    def _store(self, holder: object, stored: StoredTensor) -> str:
        if id(holder) not in self._seen:
            name = self._unique_name(stored.name)
            self._seen[id(holder)], self.stored[name] = (holder, name), replace(stored, name=name)
        return self._seen[id(holder)][1]

    def _unique_name(self, name: str) -> str:
        """Return `name`, with a suffix if it is taken. The main graph is parsed first, so it keeps the file's names."""
        self._name_counts[name] = uses = self._name_counts.get(name, 0) + 1
        return name if uses == 1 else self._unique_name(f"{name}#{uses}")


def _inlined(call: Node, body: list[Node], results: Sequence[str]) -> list[Node]:
    if len(results) < len(call.outputs):
        raise InputError(f"{call} has {len(call.outputs)} outputs, but what it calls has {len(results)}")
    identity, pairs = registry.find("", "Identity", 1), zip(results, call.outputs, strict=False)
    nodes = body + [Node(call.name, "Identity", "", 1, [inner], [out], {}, identity) for inner, out in pairs if out]
    for node in nodes:
        node.annotations = call.annotations | node.annotations
    return nodes


class _Expansion:
    """Expands a node into the function body that ONNX defines. That is done lazily, as it may depend on input types."""

    def __init__(self, node: Node, attributes: Mapping[str, AttributeProto]) -> None:
        self._node = node
        self._attributes = copy.deepcopy(attributes)
        self._bodies: dict[object, tuple[Graph, dict[str, Static]]] = {}

    def __call__(self, inputs: Sequence[Value]) -> tuple[Graph, dict[str, Static]]:
        specs = tuple(None if value is None else shape_and_dtype(value) for value in inputs)
        if specs not in self._bodies:
            types = [helper.make_tensor_type_proto(CODES[spec[1]], spec[0]) if spec else TypeProto() for spec in specs]
            with outside_trace():
                self._bodies = {specs: self._build(types)}
        return self._bodies[specs]

    def _build(self, types: list[TypeProto]) -> tuple[Graph, dict[str, Static]]:
        node = self._node
        inputs = [name and f"input {index}" for index, name in enumerate(node.inputs)]
        outputs = [name and f"output {index}" for index, name in enumerate(node.outputs)]
        call = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        for name, attribute in self._attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        schema: Any = onnx.defs.get_schema(node.op_type, node.opset, node.domain)
        if schema.has_context_dependent_function:
            opset = _body_opset(schema.context_dependent_function_opset_versions, node.opset)
            serialised = call.SerializeToString(), [kind.SerializeToString() for kind in types]
            data = schema.get_context_dependent_function_with_opset_version(opset, *serialised)
        else:
            opset = _body_opset(schema.function_opset_versions, node.opset)
            data = schema.get_function_with_opset_version(opset)
        if not data:
            raise UnsupportedError("ONNX gives no definition for these inputs and attributes")
        parser, inner = _Parser(), replace(node, inputs=inputs, outputs=outputs)
        nodes = parser.body(FunctionProto.FromString(data), inner, self._attributes, _Scope({node.domain: opset}))
        graph = Graph.of(inputs, list(filter(None, outputs)), nodes, {})
        check_supported(graph)
        return graph, {name: Static(stored.read()) for name, stored in parser.stored.items()}


def _body_opset(opsets: Sequence[int], wanted: int) -> int:
    """Pick the newest of `opsets` up to `wanted`. Else pick the oldest, as a body may be newer than its operator."""
    return max((opset for opset in opsets if opset <= wanted), default=min(opsets))


def _check_text(names: Iterable[object]) -> None:
    """Raise if a name is not valid UTF-8, in which case protobuf returns it as bytes."""
    for name in names:
        if not isinstance(name, str):
            raise InputError(f"the model is damaged: the name {name!r} is not UTF-8 text")


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
