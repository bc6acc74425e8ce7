"""A model's nodes, ready to run. Every value has a name of its own, across subgraphs too."""

import graphlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from onnx import ValueInfoProto

from treadle.errors import InputError
from treadle.onnx.registry import Operator
from treadle.onnx.values import Known, Value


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
    notes: dict[str, int] = field(default_factory=dict)
    """Integer attributes that start with two underscores, which ONNX leaves to tools."""
    expand: Callable[[Sequence[Value]], tuple["Graph", dict[str, Known]]] | None = None
    """Gives the body that ONNX defines for these inputs, and its constants."""
    refusal: str | None = None
    """Why the node cannot run. That is an error only if the outputs need it."""
    updates: dict[int, str] = field(default_factory=dict)
    """The state that the operator's results replace, by their position."""
    folded: tuple[object, Any] | None = None
    """The known inputs of its last run, and the results."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})" if self.name else f"the {self.op_type} node of {self.label!r}"

    @property
    def label(self) -> str:
        """Many nodes have no name, and go by their first output."""
        return self.name or next(filter(None, self.outputs), "")

    @cached_property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from outside."""
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captured)]


@dataclass(eq=False)
class Graph:
    """The nodes that the outputs need, in an order in which they can run."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    declared: dict[str, ValueInfoProto] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: list[str], outputs: list[str], nodes: list[Node], declared: dict[str, Any]) -> "Graph":
        needed, kept = set(outputs), []
        for node in reversed(_ordered(nodes)):
            if needed.intersection(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        return cls(inputs, outputs, kept[::-1], declared)

    @cached_property
    def makers(self) -> dict[str, Node]:
        return _makers(self.nodes)

    @cached_property
    def captured(self) -> list[str]:
        """The stored tensors that it reads, and the values of the graphs around it."""
        reads = dict.fromkeys([*(name for node in self.nodes for name in node.reads), *self.outputs])
        return [name for name in reads if name not in self.makers and name not in self.inputs]

    @cached_property
    def finished(self) -> dict[Node, list[str]]:
        """For each node, the values that nothing needs after it."""
        last = self.makers | {name: node for node in self.nodes for name in node.reads if name in self.makers}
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


def _makers(nodes: Iterable[Node]) -> dict[str, Node]:
    return {name: node for node in nodes for name in node.outputs if name}


def _ordered(nodes: list[Node]) -> list[Node]:
    """ONNX demands sorted nodes, but files edited by hand often are not. A sorted list keeps its order."""
    makers, places = _makers(nodes), {node: place for place, node in enumerate(nodes)}
    before = {node: [makers[name] for name in node.reads if name in makers] for node in nodes}
    if all(places[earlier] < places[node] for node in nodes for earlier in before[node]):
        return nodes
    try:
        return list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError as error:
        labels = [node.label for node in error.args[1]]
        shown = labels if len(labels) <= 10 else [*labels[:9], "...", labels[-1]]
        raise InputError(f"the graph has a cycle: {' -> '.join(shown)}") from None
