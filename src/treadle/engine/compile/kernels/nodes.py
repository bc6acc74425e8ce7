"""Reading and editing the nodes of a traced graph, each of which carries a fake tensor of its result."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

aten = torch.ops.aten

IN_ORDER = (0, 1, 2, 3)
VIEWS = aten.permute.default, aten.detach.default, aten.alias.default


class View(NamedTuple):
    """`node.permute(axes)`. Keras's images change the order of their axes between one layer and the next."""

    node: fx.Node
    axes: tuple[int, ...] = IN_ORDER

    def operand(self, index: int = 0) -> "View":
        """Return an operand of this elementwise node, seen the same way."""
        return View(self.node.args[index], self.axes).source()  # type: ignore[arg-type]

    def source(self) -> "View":
        """Return the same tensor as a view of the node that computed it."""
        if self.node.target not in VIEWS:
            return self
        order: Any = self.node.args[1] if self.node.target is aten.permute.default else IN_ORDER
        return View(self.node, tuple(order[axis] % 4 for axis in self.axes)).operand()

    def emit(self) -> fx.Node:
        return self.node if self.axes == IN_ORDER else emit(aten.permute.default, self.node, list(self.axes))


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axes.index(axis) for axis in IN_ORDER)


def value(node: Any) -> Any:
    return node.meta["val"]


def is_images(node: object, dtype: torch.dtype = torch.bfloat16) -> bool:
    x = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(x, Tensor) and x.ndim == 4 and x.is_cpu and x.dtype == dtype and x.numel() > 0


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


def arguments(node: Any) -> dict[str, Any]:
    """Return all of an operator's arguments by name."""
    formal = node.target._schema.arguments
    given = dict(zip((argument.name for argument in formal), node.args, strict=False))
    return {argument.name: argument.default_value for argument in formal} | given | node.kwargs


def emit(target: Any, *operands: Any, **options: Any) -> fx.Node:
    """Add a call at the graph's insertion point. The first operand is a node."""
    node = operands[0].graph.call_function(target, operands, options)
    node.meta["val"] = target(*fx.map_arg(operands, value), **options)
    return node


def emit_named(target: Any, named: dict[str, Any]) -> fx.Node:
    return emit(target, *(named.get(argument.name) for argument in target._schema.arguments))


def item(node: fx.Node, index: int) -> fx.Node:
    return emit(operator.getitem, node, index)


def items(node: fx.Node, index: int) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == index]


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the nodes that use a node, or a view of it."""
    for user in node.users:
        yield from readers(user) if user.target in VIEWS else [user]


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def writes_to_images(graph: fx.Graph) -> bool:
    """Whether anything changes memory that a 4-D tensor uses, so that it matters when that tensor is read."""
    values = (node.meta.get("val") for node in graph.nodes)
    images = {x.untyped_storage() for x in values if isinstance(x, Tensor) and x.ndim == 4 and not x.is_sparse}
    written: list[fx.Node] = []
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            names = (a.name for a in node.target._schema.arguments if a.alias_info and a.alias_info.is_write)
            fx.map_arg([arguments(node)[name] for name in names], written.append)
    return any(not value(node).is_sparse and value(node).untyped_storage() in images for node in written)
