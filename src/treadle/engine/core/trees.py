"""Pytrees that also include dataclasses, namespaces and subclasses of dict, which torch's pytree takes for leaves."""

import dataclasses
from collections import UserDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from treadle.engine.core.torch_internals import pytree


class _Record(NamedTuple):
    kind: Any
    attributes: dict[str, Any]
    items: dict[Any, Any]


def expand(tree: Any) -> Any:
    """Return an equivalent tree in which `pytree` finds every tensor. `collapse` is the inverse."""
    return tree if isinstance(tree, Tensor) else pytree.tree_map(_expand_leaf, tree)


def collapse(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return tree
    return pytree.tree_map(_collapse_leaf, tree, is_leaf=lambda node: isinstance(node, _Record))


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    return collapse(pytree.tree_map_only(Tensor, function, expand(tree)))


def _expand_leaf(leaf: Any) -> Any:
    if isinstance(leaf, type):
        return leaf
    if dataclasses.is_dataclass(leaf):
        attributes = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
    elif isinstance(leaf, (dict, UserDict, SimpleNamespace)):
        attributes = {}
    else:
        return leaf
    attributes |= getattr(leaf, "__dict__", {})
    return _Record(type(leaf), expand(attributes), expand(dict(leaf)) if isinstance(leaf, dict) else {})


def _collapse_leaf(leaf: Any) -> Any:
    if not isinstance(leaf, _Record):
        return leaf
    rebuilt = leaf.kind.__new__(leaf.kind)  # Like `copy.copy`, this skips `__init__`, whose arguments are unknown.
    for name, value in collapse(leaf.attributes).items():
        object.__setattr__(rebuilt, name, value)
    for key, value in collapse(leaf.items).items():
        rebuilt[key] = value
    return rebuilt
