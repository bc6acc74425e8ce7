"""Removes in-place operations and copies from a graph, since a fusion must not move a read past a write."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from treadle.engine.compile.kernels.rewriting.nodes import add_call, arguments, fake, is_images, replace
from treadle.engine.compile.kernels.torch_internals import UNSAFE_VIEW, schema

aten = torch.ops.aten

_OUT_OF_PLACE = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
    aten.div_.Scalar: aten.div.Scalar,
    aten.copy_.default: aten.copy.default,
    **{
        getattr(aten, f"{name}_").default: getattr(aten, name).default
        for name in ("relu", "hardtanh", "silu", "hardswish", "hardsigmoid", "sigmoid", "leaky_relu", "elu")
    },
}


def remove_writes(graph: fx.Graph) -> None:
    """Make `out += shortcut`, `ReLU(inplace=True)` and the like out of place, and isolate any other write to an image.

    The first is safe if the tensor is not an input, and whatever reads it later does so through the write's result.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    aliases = defaultdict[Any, list[fx.Node]](list)
    for node in graph.nodes:
        if (storage := _storage(node)) is not None:
            aliases[storage].append(node)
    images = {storage for storage, nodes in aliases.items() if any(fake(node).ndim == 4 for node in nodes)}
    last_writes = {}
    for node in graph.nodes:
        for storage in (storage for storage in map(_storage, _written_by(node)) if storage in images):
            earlier = [alias for alias in aliases[storage] if position[alias] < position[node]]
            unread = all(position[user] <= position[node] for alias in earlier for user in alias.users)
            if unread and earlier[0].op == "call_function" and storage not in last_writes and _keeps_layout(node):
                node.target = _OUT_OF_PLACE[node.target]
            else:
                last_writes[storage] = node
    # Copies that guarded against a write are needless now, such as autograd's of the input of an in-place SiLU.
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.args[0]
        untouched = last_writes.keys().isdisjoint([_storage(node), _storage(source)])
        inner = all(user.op != "output" for alias in aliases[_storage(node)] for user in alias.users)
        if is_images(node) and untouched and inner and _same_layout(fake(node), fake(source)) and _owns_memory(source):
            replace(node, source)
    for storage, last_write in last_writes.items():
        _isolate(graph, aliases[storage], last_write)


def is_never_written(node: Any) -> bool:
    """Return whether no operator writes to a tensor or to a view of it, so that it may be read at any later time."""
    while _is_view(node):
        node = node.args[0]
    pending = [node]
    while pending:
        alias = pending.pop()
        if any(alias in _written_by(user) for user in alias.users):
            return False
        pending += [user for user in alias.users if _is_view(user) and user.args[0] is alias]
    return True


def _is_view(node: fx.Node) -> bool:
    signature = schema(node.target)
    aliases = signature is not None and any(result.alias_info for result in signature.returns)
    return (
        bool(node.args)
        and isinstance(node.args[0], fx.Node)
        and (aliases or node.target in (operator.getitem, *UNSAFE_VIEW))
    )


def _isolate(graph: fx.Graph, aliases: list[fx.Node], last_write: fx.Node) -> None:
    """Put copies around a written tensor, so that no fusion matches what computed it, or delays an earlier read."""
    for alias in aliases:
        for reader in [user for user in alias.users if user < last_write and user not in aliases]:
            if alias not in _written_by(reader) and not (_is_view(reader) and reader.args[0] is alias):
                with graph.inserting_before(reader):
                    reader.replace_input_with(alias, add_call(aten.clone.default, alias))
        if _owns_memory(alias):
            with graph.inserting_after(alias):
                copy = add_call(aten.clone.default, alias)
            alias.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]


def _storage(node: Any) -> Any:
    value = node.meta.get("val")
    return value.untyped_storage() if isinstance(value, Tensor) and value.layout == torch.strided else None


def _written_by(node: fx.Node) -> list[fx.Node]:
    written: list[fx.Node] = []
    if (signature := schema(node.target)) and signature.is_mutable:
        names = (a.name for a in signature.arguments if a.alias_info and a.alias_info.is_write)
        fx.map_arg([arguments(node)[name] for name in names], written.append)
    return written


def _keeps_layout(node: Any) -> bool:
    """Return whether the node has an out-of-place form with the same dtype and strides, on which later views rely."""
    if node.target not in _OUT_OF_PLACE:
        return False
    result = _OUT_OF_PLACE[node.target](*fx.map_arg(node.args, fake), **fx.map_arg(node.kwargs, fake))
    return _same_layout(result, fake(node))


def _owns_memory(node: Any) -> bool:
    """Return whether a node is an operator's result that is no view of its arguments."""
    signature = schema((node.args[0] if node.target is operator.getitem else node).target)
    return signature is not None and not any(result.alias_info for result in signature.returns)


def _same_layout(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))
