"""Describes how a mean's count and slope were derived, so that a GPU need not be asked for their values.

If each pass derived its count by the recipe that the prediction replayed, the prediction is right. If the passes
derived their losses by one formula whose factors are Python numbers, the slopes are equal. The host knows both.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core import name_of, pytree
from treadle.engine.means.formulas import Formula
from treadle.engine.means.pooling import IN_REENTRANT_CHECKPOINT, UNUSED, Mean, Numbers, Report, pool
from treadle.engine.means.provenance import Recipe

_PLAIN = type(None), int, float, str, EllipsisType, torch.dtype, torch.device, torch.memory_format
_SUMS = {"add", "add_", "sub", "sub_", "rsub", "__add__", "__radd__", "__iadd__", "__sub__", "__rsub__", "__isub__"}


class _Unknown(Exception):
    pass


def count_derivation(recipe: Recipe) -> str | None:
    """Return a text that is equal for two recipes only if they compute the same from the same sources."""
    return _digest(recipe, lambda _, tensor: id(tensor))


def slope_derivation(formula: Formula) -> str | None:
    """Return a text that is equal for two linear formulas only if their slopes are. A tensor may only be added."""

    def term(function: Any, tensor: Tensor) -> object:
        if name_of(function) not in _SUMS:
            raise _Unknown
        return _plain(tensor.shape)

    return None if formula.piecewise_in else _digest(formula.recipe, term)


def confirm(reports: Sequence[Report], predicted: Mapping[str, str | None]) -> bool:
    """Return whether the passes must have used the true densities. `predicted` has each prediction's derivation."""
    kinds = defaultdict(set)
    for report in reports:
        kinds[report.scope].add(tuple((x.site, x.nonlinear, x.slope_derivation) for x in report.means))
    means = [mean for report in reports for mean in report.means]
    if any(len(each) > 1 for each in kinds.values()) or any(x.nonlinear or not x.slope_derivation for x in means):
        return False
    # With equal slopes, the values have no say in which means are pooled.
    pooled = pool([report._replace(means=[*map(_with_any_numbers, report.means)]) for report in reports])
    return all(
        not mean.site.stack.startswith(IN_REENTRANT_CHECKPOINT)
        and mean.count_derivation is not None
        and mean.count_derivation == predicted.get(mean.site.name)
        if mean.site.name in pooled
        else mean.site.name not in predicted
        for mean in means
    )


def _with_any_numbers(mean: Mean) -> Mean:
    return mean._replace(numbers=Numbers(1, 1, math.nan, math.nan, math.nan if mean.slope_derivation == UNUSED else 1))


def _digest(root: Recipe, of_tensor: Callable[[Any, Tensor], object]) -> str | None:
    numbers: dict[Recipe, int] = {}
    steps: list[object] = []

    def visit(function: Any, value: Any) -> object:
        if not isinstance(value, Recipe):
            return ("tensor", of_tensor(function, value)) if isinstance(value, Tensor) else _plain(value)
        if value not in numbers:
            leaves, structure = pytree.tree_flatten(value.arguments)
            steps.append((name_of(value.function), structure, [visit(value.function, leaf) for leaf in leaves]))
            numbers[value] = len(steps)
        return "step", numbers[value]

    try:
        visit(None, root)
    except _Unknown:
        return None
    return hashlib.sha256(repr(steps).encode()).hexdigest()


def _plain(value: Any) -> object:
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
    if not all(isinstance(part, _PLAIN) for part in (parts if isinstance(parts, tuple) else [parts])):
        raise _Unknown
    return value
