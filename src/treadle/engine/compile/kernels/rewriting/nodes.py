"""Helpers to read and edit a graph from `make_fx`, in which each node carries a fake tensor of its result."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from treadle.engine.compile.kernels import native
from treadle.engine.compile.kernels.torch_internals import schema

aten = torch.ops.aten

IDENTITY = (0, 1, 2, 3)
_VIEW_OPS = aten.permute.default, aten.detach.default, aten.alias.default


class Permuted(NamedTuple):
    """Stands for `node.permute(axes)`, so that patterns match across the permutes that Keras puts between layers."""

    node: fx.Node
    axes: tuple[int, ...] = IDENTITY

    def operand(self, index: int = 0) -> "Permuted":
        """Return an operand of this elementwise node, under the same permutation."""
        return Permuted(self.node.args[index], self.axes).source()  # type: ignore[arg-type]

    def source(self) -> "Permuted":
        """Skip over view nodes, and return the same tensor as a permutation of the node that computed it."""
        if self.node.target not in _VIEW_OPS:
            return self
        order: Any = self.node.args[1] if self.node.target is aten.permute.default else IDENTITY
        return Permuted(self.node, tuple(order[axis] % 4 for axis in self.axes)).operand()

    def to_node(self) -> fx.Node:
        return self.node if self.axes == IDENTITY else add_call(aten.permute.default, self.node, list(self.axes))


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axes.index(axis) for axis in IDENTITY)


def fake(node: Any) -> Any:
    return node.meta["val"]


def is_images(node: object, dtype: torch.dtype | None = None) -> bool:
    """Return whether a node is a 4-D CPU tensor of `dtype`, or by default of any dtype that has native operators."""
    x = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not (isinstance(x, Tensor) and x.ndim == 4 and x.is_cpu and x.layout == torch.strided and x.numel()):
        return False
    return x.dtype == dtype if dtype else x.dtype in (torch.float32, torch.bfloat16)


def is_native(x: Tensor) -> bool:
    """Return whether the native operators can vectorise over an image's channels."""
    return native.target_for(x.dtype, x.shape[1]) is not None


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


def is_native_in(node: fx.Node, axes: tuple[int, ...]) -> bool:
    return is_channels_last(image := fake(node).permute(axes)) and is_native(image)


def same_shape_images(a: Any, b: Any) -> bool:
    return is_images(a) and is_images(b, fake(a).dtype) and fake(a).shape == fake(b).shape


def is_residual_add(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and same_shape_images(*node.args[:2]) and arguments(node)["alpha"] == 1


def arguments(node: Any) -> dict[str, Any]:
    """Return all of a call's arguments by name, in the schema's order."""
    defaults = {argument.name: argument.default_value for argument in schema(node.target).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def add_call(target: Any, *operands: Any, **options: Any) -> fx.Node:
    """Add a call at the graph's insertion point. The first operand must be a node."""
    node = operands[0].graph.call_function(target, operands, options)
    node.meta["val"] = target(*fx.map_arg(operands, fake), **options)
    return node


def cast(node: fx.Node, dtype: torch.dtype = torch.float32) -> fx.Node:
    return node if fake(node).dtype == dtype else add_call(aten._to_copy.default, node, dtype=dtype)


def getitem(node: fx.Node, index: int) -> fx.Node:
    return add_call(operator.getitem, node, index)


def results(node: fx.Node, index: int) -> list[fx.Node]:
    """Return the existing `node[index]` nodes."""
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == index]


def consumers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the nodes that use a node, or a view of it."""
    for user in node.users:
        yield from consumers(user) if user.target in _VIEW_OPS else [user]


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def replace_if_alike(old: fx.Node, new: fx.Node) -> None:
    """Replace a node unless the strides or the device differ, as later views may rely on those."""
    if (fake(old).stride(), fake(old).device) == (fake(new).stride(), fake(new).device):
        replace(old, new)
