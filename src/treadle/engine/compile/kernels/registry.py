"""Registers operators under `torch.ops.treadle`, without `torch.library.custom_op`, which would import Dynamo."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("treadle", "FRAGMENT")
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""The Python function of each native operator. Calling that saves two trips through the dispatcher."""


def _define(name: str, function: Callable[..., Any], dispatch_key: str) -> None:
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, dispatch_key)


def native_op(meta: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as an operator that is opaque to the compiler. `meta` returns its outputs, uninitialised."""

    def register(function: Callable[..., Any]) -> Any:
        _define(function.__name__, function, "CPU")
        _LIBRARY.impl(function.__name__, meta, "Meta")
        operator = getattr(torch.ops.treadle, function.__name__).default
        FUNCTIONS[operator] = function
        return operator

    return register


def composite_op(meta: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function of ATen operators so that it is traced as one node, which is quick, and easy to match.

    Before Inductor runs, the node is switched to the `.inline` overload, which it decomposes. `meta` is as above.
    """

    def register(function: Callable[..., Any]) -> Any:
        _define(function.__name__, function, "CompositeExplicitAutograd")
        _LIBRARY.impl(function.__name__, meta, "Meta")
        _define(f"{function.__name__}.inline", function, "CompositeImplicitAutograd")
        return getattr(torch.ops.treadle, function.__name__).default

    return register
