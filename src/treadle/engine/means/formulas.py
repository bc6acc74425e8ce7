"""Records how a score follows from the means in it, so that it can be computed again from other values of them."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import is_in_place, name_of, pytree, tensor_arguments
from treadle.engine.means.provenance import Recipe, sources_of

_COMPARISONS = {"ge", "gt", "le", "lt", "greater", "greater_equal", "less", "less_equal"}
_PIECEWISE = {
    *_COMPARISONS,
    *("clamp", "clamp_max", "clamp_min", "clip", "max", "min", "maximum", "minimum", "amax", "amin", "fmax", "fmin"),
    *("median", "msort"),
}
"""Autograd takes their slopes for constants, although the operands' values choose them."""


class Formula(NamedTuple):
    """A recipe whose sources are means, by site. Whatever else went into it is a constant."""

    recipe: Recipe
    scalar: bool
    """Whether every step gave a scalar. If not, the formula may be a part of the model."""
    piecewise_in: frozenset[Hashable] = frozenset()

    def slopes(self, means: Mapping[Any, Tensor]) -> dict[Any, tuple[Tensor, bool]]:
        """For each mean that the formula uses, return the derivative, and whether that depends on any mean."""
        with torch.inference_mode(False), torch.enable_grad():
            leaves = {key: mean.detach().clone().requires_grad_() for key, mean in means.items()}
            if not (value := self.recipe.run(leaves, {})).requires_grad:
                return {}
            slopes = torch.autograd.grad(value.sum(), [*leaves.values()], create_graph=True, allow_unused=True)
        return {
            key: (x.detach(), x.requires_grad or (self.scalar and key in self.piecewise_in))
            for key, x in zip(leaves, slopes, strict=True)
            if x is not None
        }


class Formulas:
    def __init__(self) -> None:
        self._of = WeakIdKeyDictionary()
        self._numbers: dict[int, tuple[float, Formula]] = {}
        """By its `id`, each `.item()` of a tensor with a formula, since a metric may return that."""

    def add_mean(self, mean: Tensor, key: object) -> None:
        self._of[mean] = Formula(Recipe(None, key), True)

    def get(self, tensor: Tensor) -> Formula | None:
        return self._of.get(tensor)

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call a torch function, and extend the formulas of its arguments."""
        inputs = [self._of[x] for x in tensor_arguments((*args, *kwargs.values())) if x in self._of] if self._of else []
        if not inputs:
            result = function(*args, **kwargs)
            if args and id(args[0]) in self._numbers and name_of(function) == "as_tensor":
                self._of[result] = self._numbers[id(args[0])][1]
            return result
        if any(x.ndim > 1 for x in tensor_arguments((*args, *kwargs.values()))):
            return function(*args, **kwargs)
        with torch.inference_mode(False):
            arguments = pytree.tree_map_only(Tensor, self._operand, (args, kwargs))  # Before any change in place.
        result, name = function(*args, **kwargs), name_of(function)
        changed = args[0] if is_in_place(function) else result
        if name in ("item", "__float__") and isinstance(result, float):
            self._numbers[id(result)] = result, inputs[0]
        elif isinstance(changed, Tensor) and (
            changed.is_floating_point() or (name.strip("_") in _COMPARISONS and not changed.ndim)
        ):
            recipe = inputs[0].recipe if name in ("detach", "detach_", "data") else Recipe(function, arguments)
            pieces = [sources_of(recipe)] if name.strip("_") in _PIECEWISE else [each.piecewise_in for each in inputs]
            scalar = not changed.ndim and all(each.scalar for each in inputs)
            self._of[changed] = Formula(recipe, scalar, frozenset[Hashable]().union(*pieces))
        return result

    def _operand(self, tensor: Tensor) -> Recipe | Tensor:
        return self._of[tensor].recipe if tensor in self._of else tensor.detach().clone()
