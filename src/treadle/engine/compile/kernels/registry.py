"""Registers operators as `torch.ops.treadle`. Those of `torch.library.custom_op` load Dynamo when they are called."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("treadle", "FRAGMENT")


def _define(name: str, function: Callable[..., Any], key: str) -> None:
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, key)


def kernel(blank: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function an operator that the compiler calls as it is. `blank` returns empty results for its arguments."""

    def register(function: Callable[..., Any]) -> Any:
        _define(function.__name__, function, "CPU")
        _LIBRARY.impl(function.__name__, blank, "Meta")
        return getattr(torch.ops.treadle, function.__name__).default

    return register


def formula(function: Callable[..., Any]) -> Any:
    """Make a function of ATen operators one node of a trace, which a rewrite can recognise.

    The compiler sees through the overload `inline`.
    """
    _define(function.__name__, function, "CompositeExplicitAutograd")
    _define(f"{function.__name__}.inline", function, "CompositeImplicitAutograd")
    return getattr(torch.ops.treadle, function.__name__).default
