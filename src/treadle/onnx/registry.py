"""The operators, by domain, name and opset.

An operator is a function whose signature says how it is called:

    @operator("Squeeze")
    def squeeze(data: Tensor, axes: list[int] | None = None) -> Tensor: ...

The node's inputs come by position, and an omitted one is None. Its attributes come by name, with the
defaults of the model's opset filled in. So one parameter serves for `axes`, which was an attribute
until opset 13 and has been an input since. An attribute that the function does not take is refused at load.

| Annotation | The argument |
|---|---|
| `Tensor`, `list[Tensor]` | A tensor or a sequence, which the function must not write to |
| `int`, `float`, `bool`, `list[int]`, `list[float]` | An input's content, as Python values. It has no gradient |
| `Tensor | float`, `Tensor | bool` | A Python value if the input is a `Static` scalar, and else a tensor |
| `torch.dtype` | An attribute that names a type |
| `Literal[...]` | An attribute whose other values are refused at load |
| `Value` | The input as it is, for a function that takes `interp` |

These keywords are filled in for a function that has them:

| Keyword | The argument |
|---|---|
| `device` | Where to make new tensors |
| `outputs` | The number of the node's outputs |
| `training` | The module's mode, or None where the node is to do what the file says |
| `interp` | The `Interpreter`. Such a function gets raw `Value`s, and is neither constant-folded nor vmapped |

It returns a tensor, a list for a sequence, or a tuple for several outputs, of which the node may use fewer.
"""

import bisect
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

from torch import Tensor

from treadle.onnx.values import Static, Value, numbers_of

OLDEST_OPSET = 6
_INJECTED = ("device", "outputs", "training", "interp")
_Function = TypeVar("_Function", bound=Callable[..., Any])
Converter = Callable[[Value], Any]


class UseExpansion(Exception):
    """Raised by an operator's function to fall back to the function body that ONNX defines."""


@dataclass(frozen=True)
class Operator:
    key: tuple[str, str]
    function: Callable[..., Any]
    since: int
    family: str
    differentiable: bool
    random: bool
    converters: Mapping[int, Converter]
    """By position, the functions that turn an input into Python values, as the annotations ask."""
    attributes: Mapping[str, frozenset[Any]]
    """The function's parameter names, each with the members of its annotation's union or `Literal`."""
    injected: tuple[str, ...]
    renamed: Mapping[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by registry key, because many of the functions are closures."""
        return find, (*self.key, self.since)

    def is_python_argument(self, position: int) -> bool:
        return self.converters.get(position, _number_if_static) is not _number_if_static


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""By domain and name, each operator's versions, oldest first."""
CALLS: dict[tuple[str, str], str] = {}
"""Call-like operators, each with the attribute that holds its subgraph. They are inlined like local functions."""


def operator(
    *names: str,
    since: int = 1,
    domain: str = "",
    differentiable: bool = True,
    random: bool = False,
    renamed: Mapping[str, str] = {},
) -> Callable[[_Function], _Function]:
    """Register a function for the opsets from `since` until a later version replaces it.

    Args:
        differentiable: False if no gradient passes through, as for a comparison.
        random: True if it draws random numbers, so that it is never constant-folded.
        renamed: Maps attribute names that are not valid in Python, such as `lambda`, to parameters.
    """

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        types = {p.name: _alternatives(p.annotation) for p in parameters}
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        entry = Operator(
            (domain, names[0]),
            function,
            since,
            function.__module__.rpartition(".")[2],
            differentiable,
            random,
            {index: _CONVERTERS[types[name]] for index, name in enumerate(positional) if types[name] in _CONVERTERS},
            {name: kind for name, kind in types.items() if name not in _INJECTED}
            | {name: types[parameter] for name, parameter in renamed.items()},
            tuple(name for name in _INJECTED if name in types),
            renamed,
        )
        for name in names:
            bisect.insort(OPERATORS.setdefault((domain, name), []), entry, key=lambda version: version.since)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    return next((version for version in reversed(OPERATORS.get((domain, name), ())) if version.since <= opset), None)


def _alternatives(annotation: Any) -> frozenset[Any]:
    several = typing.get_origin(annotation) in (UnionType, Literal)
    return frozenset(typing.get_args(annotation) if several else [annotation]) - {NoneType}


def _number(kind: type, value: Value) -> Any:
    """Return a one-element input as a number, or None if it is empty, which is how some exporters omit an input."""
    numbers = numbers_of(value)
    if len(numbers) > 1:
        raise ValueError(f"an input has {len(numbers)} values where one is needed")
    return kind(numbers[0]) if numbers else None


def _numbers(kind: type, value: Value) -> list[Any]:
    return list(map(kind, numbers_of(value)))


def _number_if_static(value: Value) -> Any:
    return value.numbers[0] if isinstance(value, Static) and value.tensor.ndim == 0 else value


_CONVERTERS: dict[frozenset[Any], Converter] = {
    frozenset([int]): partial(_number, int),
    frozenset([float]): partial(_number, float),
    frozenset([bool]): partial(_number, bool),
    frozenset([list[int]]): partial(_numbers, int),
    frozenset([list[float]]): partial(_numbers, float),
    frozenset([Tensor, float]): _number_if_static,
    frozenset([Tensor, bool]): _number_if_static,
}
