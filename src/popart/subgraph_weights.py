"""Moves the float initializers of subgraphs to the main graph, where a session trains, reads and saves weights."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from onnx import GraphProto, TensorProto

_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE


def hoist_initializers(main: GraphProto) -> None:
    """Each keeps its name, unless another graph defines that too. It then gets a suffix such as `__1`."""
    # A `call` node holds a copy of its callee. Equal copies are one subgraph, so they share its weights.
    copies: dict[object, list[GraphProto]] = {}
    for index, (key, graph) in enumerate(_subgraphs(main)):
        copies.setdefault(key or index, []).append(graph)
    definitions = Counter(name for graph, *_ in ([main], *copies.values()) for name in _defined(graph))
    for graphs in copies.values():
        for tensor in [tensor for tensor in graphs[0].initializer if tensor.data_type in _FLOATS]:
            old = new = tensor.name
            if definitions[old] > 1:
                new = next(name for n in itertools.count(1) if (name := f"{old}__{n}") not in definitions)
                definitions[new] = 1
            main.initializer.append(tensor)
            main.initializer[-1].name = new
            for graph in graphs:
                _remove(graph.initializer, old)
                _remove(graph.input, old)
                _rename(graph, old, new)


def _subgraphs(main: GraphProto) -> Iterator[tuple[object, GraphProto]]:
    """Yield each subgraph at any depth, with a key that is equal for the copies of a callee and of what it holds."""

    def visit(graph: GraphProto, outer: object) -> Iterator[tuple[object, GraphProto]]:
        for position, node in enumerate(graph.node):
            for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
                key: object = (outer, position, attribute.name) if outer else None
                key = attribute.g.SerializeToString() if attribute.name == "callee" else key
                yield key, attribute.g
                yield from visit(attribute.g, key)

    return visit(main, None)


def _defined(graph: GraphProto) -> set[str]:
    stored = {entry.name for entries in (graph.initializer, graph.input) for entry in entries}
    return stored | {name for node in graph.node for name in node.output}


def _remove(entries: Any, name: str) -> None:
    for index in reversed([index for index, entry in enumerate(entries) if entry.name == name]):
        del entries[index]


def _rename(graph: GraphProto, old: str, new: str) -> None:
    for value in (value for value in graph.output if value.name == old):
        value.name = new
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g") and old not in _defined(attribute.g):
                _rename(attribute.g, old, new)
