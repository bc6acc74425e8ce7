"""Records how tensors follow from a micro-batch, so that a loss's count can be computed without running the model."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import base_of, is_in_place, name_of, pytree, tensor_arguments

_MOVES_FIRST_AXIS = {"T", "mT", "t", "transpose", "swapaxes", "permute", "movedim", "moveaxis", "stack"}
_AXIS_POSITIONS = {"unbind": 1, "select": 1, "narrow": 1, "split": 2, "chunk": 2, "tensor_split": 2}
_JOINS = {"cat", "concat", "concatenate", "stack"}


@dataclass(frozen=True, eq=False)
class Recipe:
    """A call whose arguments are constants and other recipes. With no function, it stands for `sources[arguments]`."""

    function: Callable[..., Any] | None
    arguments: Any

    def run(self, sources: Mapping[Any, Tensor], done: dict["Recipe", Any]) -> Any:
        if self in done:
            return done[self]
        if self.function is None:
            done[self] = sources[self.arguments].clone()
        else:
            args, kwargs = pytree.tree_map_only(Recipe, lambda recipe: recipe.run(sources, done), self.arguments)
            done[self] = _call_out_of_place(self.function, args, kwargs)
        return done[self]


def sources_of(recipe: Recipe | Tensor | None) -> set[Hashable]:
    """Return the keys of a recipe's sources, its calls such as `torch.ones`, and ("outside", id) for other tensors."""
    found, seen, pending = set[Hashable](), set[Recipe](), [recipe]
    while pending:
        if isinstance(item := pending.pop(), Tensor):
            found.add(("outside", id(base_of(item))))
        elif isinstance(item, Recipe) and item not in seen:
            seen.add(item)
            if item.function is None:
                found.add(item.arguments)
            else:
                operands = [x for x in pytree.tree_leaves(item.arguments) if isinstance(x, (Recipe, Tensor))]
                pending += operands
                if not operands:
                    found.add(item)
    return found


class Origin(NamedTuple):
    recipe: Recipe | Tensor | None
    """A tensor from outside the pass stands for itself. None means that the value depends on the model's weights."""
    batch_first: bool = False
    some_rows: bool = False
    """Whether the tensor holds only some rows of the batch, as `y[i]` does in a loop over the samples."""


class Provenance:
    def __init__(self) -> None:
        self._origins: dict[int, tuple[weakref.ref[Tensor], Origin]] = {}
        self._inheriting = False
        self.written: list[Recipe | Tensor | None] = []
        """The recipes of the tensors that were changed in place. Those of their aliases may no longer be true."""
        self.regrouped: list[Recipe | Tensor | None] = []

    def add_source(self, tensor: Tensor, key: Hashable, *, batch_first: bool = False, some_rows: bool = False) -> None:
        self._set(tensor, Origin(Recipe(None, key), batch_first, some_rows))

    def of(self, tensor: Tensor) -> Origin:
        reference, origin = self._origins.get(id(tensor), (None, None))
        if tensor.requires_grad:
            return Origin(None)
        if reference and origin and reference() is tensor:
            return origin
        return Origin(tensor if type(tensor) is Tensor else None)  # Not a parameter, nor a trace's fake tensor.

    @contextmanager
    def inheriting(self) -> Iterator[None]:
        """In the block, results get their first input's origin. The engine joins and splits micro-batches in it."""
        self._inheriting = True
        try:
            yield
        finally:
            self._inheriting = False

    def record(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Note the origin of a torch function's results."""
        name = name_of(function)
        if "out" in kwargs or name == "__set__" or kwargs.get("inplace") or is_in_place(function):
            for tensor in tensor_arguments([kwargs.get("out", args[:1])]):
                self.written += self._last_recipe(tensor), self._last_recipe(base_of(tensor))
        result = args[0] if name == "__setitem__" else result
        several = isinstance(result, (tuple, list))
        results = [(i, x) for i, x in enumerate(result if several else [result]) if isinstance(x, Tensor)]
        if all(tensor.requires_grad for _, tensor in results):
            return
        origins = [self.of(tensor) for tensor in tensor_arguments((*args, *kwargs.values()))]
        if self._inheriting and origins:
            self.regrouped += [origin.recipe for origin in origins]
            for _, tensor in results:
                self._set(tensor, origins[0])
            return
        recipe = None
        if all(origin.recipe is not None for origin in origins) and not kwargs.get("generator") and "out" not in kwargs:
            if name in ("view", "reshape") and not several and result.ndim == 1 and result.dtype == args[0].dtype:
                function, args, kwargs = torch.flatten, args[:1], {}  # Without the length, which differs among batches.
            arguments = pytree.tree_map_only(Tensor, lambda tensor: self.of(tensor).recipe, (args, kwargs))
            recipe = Recipe(function, arguments)
        from_rows, from_batch = any(o.some_rows for o in origins), any(o.batch_first for o in origins)
        picks = bool(origins) and origins[0].batch_first and _picks_rows(name, args, kwargs)
        some_rows = picks or (from_rows and name not in _JOINS)
        batch_first = (from_rows and name in _JOINS) or (from_batch and name not in _MOVES_FIRST_AXIS)
        for index, tensor in results:
            part = Recipe(operator.getitem, ((recipe, index), {})) if several and recipe else recipe
            self._set(tensor, Origin(part, batch_first and not some_rows, some_rows))

    def _last_recipe(self, tensor: Tensor) -> Recipe | Tensor | None:
        """Unlike `of`, also know a tensor that the change has made require gradients."""
        reference, origin = self._origins.get(id(tensor), (None, None))
        return origin.recipe if reference and origin and reference() is tensor else self.of(tensor).recipe

    def _set(self, tensor: Tensor, origin: Origin) -> None:
        self._origins[id(tensor)] = weakref.ref(tensor), origin


def _call_out_of_place(function: Any, args: Any, kwargs: Any) -> Any:
    """Call a torch function. If it works in place, give it a copy to change, and return that."""
    if not is_in_place(function):
        return function(*args, **kwargs)
    function(copy := args[0].clone(), *args[1:], **kwargs)
    return copy


def _picks_rows(name: str, args: Any, kwargs: Any) -> bool:
    if name == "__getitem__":
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        if isinstance(index, slice):
            return isinstance(index.start, int) and isinstance(index.stop, int) and index.stop > 0
        return type(index) is int or (isinstance(index, Tensor) and index.ndim == 0)
    if (position := _AXIS_POSITIONS.get(name)) is None:
        return False
    return kwargs.get("dim", (*args, 0)[min(position, len(args))]) == 0
