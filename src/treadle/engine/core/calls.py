"""Helpers for the calls that a `TorchFunctionMode` sees."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "and", "or", "xor")}


def name_of(function: Any) -> str:
    """Return a torch function's name. That of a property, such as `x.T`, is on the descriptor."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def is_in_place(function: Any) -> bool:
    name = name_of(function)
    return (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or name in _IN_PLACE_OPERATORS


def tensor_arguments(arguments: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples. This runs for each operation, where `pytree` would be too slow."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, (tuple, list)):
            yield from tensor_arguments(argument)
