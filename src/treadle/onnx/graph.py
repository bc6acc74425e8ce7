"""`Node` and `Graph`: the parsed form of a model. Value names are unique, across subgraphs too."""

import graphlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from onnx import NodeProto, ValueInfoProto

from treadle.errors import InputError
from treadle.onnx.registry import Operator
from treadle.onnx.values import Static, Value


@dataclass(eq=False)
class Node:
    name: str
    op_type: str
    domain: str
    opset: int
    inputs: list[str]
    """An omitted input or output is the empty string."""
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    operator: Operator | None = None
    annotations: dict[str, int] = field(default_factory=dict)
    """The integer attributes whose names start with two underscores, which ONNX reserves for tools."""
    expand: Callable[[Sequence[Value]], tuple["Graph", dict[str, Static]]] | None = None
    """Returns the function body that ONNX defines for this operator and these inputs, and the body's constants."""
    unsupported: str | None = None
    """Why the node cannot run, or None. This is an error only if the outputs depend on the node."""
    state_updates: dict[int, str] = field(default_factory=dict)
    """Maps the index of a result to the batch norm statistic that it overwrites in training."""
    folded: tuple[object, Any] | None = None
    """The constant folding cache: the `Static` inputs of the last call, and its results."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})" if self.name else f"the {self.op_type} node of {self.label!r}"

    @property
    def label(self) -> str:
        """The node's name or, since many nodes have none, its first output's."""
        return self.name or next(filter(None, self.outputs), "")

    @cached_property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @cached_property
    def reads(self) -> list[str]:
        """The node's inputs, and the outer values that its subgraphs capture."""
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captured)]


@dataclass(eq=False)
class Graph:
    """The nodes that the outputs need, in topological order."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    declared: dict[str, ValueInfoProto] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: list[str], outputs: list[str], nodes: list[Node], declared: dict[str, Any]) -> "Graph":
        needed, kept = set(outputs), []
        for node in reversed(_topological_order(nodes)):
            if needed.intersection(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        return cls(inputs, outputs, kept[::-1], declared)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return _producers(self.nodes)

    @cached_property
    def captured(self) -> list[str]:
        """The names that the graph reads but does not define: stored tensors, and values of enclosing graphs."""
        reads = dict.fromkeys([*(name for node in self.nodes for name in node.reads), *self.outputs])
        return [name for name in reads if name not in self.producers and name not in self.inputs]

    @cached_property
    def dead_after(self) -> dict[Node, list[str]]:
        """For each node, the values that can be freed after it has run."""
        last = self.producers | {name: node for node in self.nodes for name in node.reads if name in self.producers}
        names: dict[Node, list[str]] = {node: [] for node in self.nodes}
        for name in last.keys() - self.outputs:
            names[last[name]].append(name)
        return names

    def walk(self) -> Iterator[Node]:
        """Yield every node, each after those of its subgraphs."""
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.walk()
            yield node


def walk_protos(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes of a proto, including those in subgraphs."""
    for node in nodes:
        yield node
        yield from walk_protos(inner for attribute in node.attribute for inner in attribute.g.node)


def _producers(nodes: Iterable[Node]) -> dict[str, Node]:
    return {name: node for node in nodes for name in node.outputs if name}


def _topological_order(nodes: list[Node]) -> list[Node]:
    """Sort the nodes if they are out of order, which ONNX forbids but is common in files edited by hand."""
    producers, positions = _producers(nodes), {node: place for place, node in enumerate(nodes)}
    before = {node: [producers[name] for name in node.reads if name in producers] for node in nodes}
    if all(positions[earlier] < positions[node] for node in nodes for earlier in before[node]):
        return nodes
    try:
        return list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError as error:
        labels = [node.label for node in error.args[1]]
        shown = labels if len(labels) <= 10 else [*labels[:9], "...", labels[-1]]
        raise InputError(f"the graph has a cycle: {' -> '.join(shown)}") from None
