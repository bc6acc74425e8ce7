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
| `Tensor | float`, `Tensor | bool` | A Python value if the input is a known scalar, and else a tensor |
| `torch.dtype` | An attribute that names a type |
| `Literal[...]` | An attribute whose other values are refused at load |
| `Value` | The input as it is, for a function that takes `run` |

These keywords are filled in for a function that has them:

| Keyword | The argument |
|---|---|
| `device` | Where to make new tensors |
| `outputs` | The number of the node's outputs |
| `training` | The module's mode, or None where the node is to do what the file says |
| `run` | The `Run`. Such a function steers, and is neither folded nor mapped over samples |

It returns a tensor, a list for a sequence, or a tuple for several outputs, of which the node may use fewer.
"""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

from torch import Tensor

from treadle.onnx.values import Known, Value, numbers_of

OLDEST_OPSET = 6
_SUPPLIED = ("device", "outputs", "training", "run")
_Function = TypeVar("_Function", bound=Callable[..., Any])
Reader = Callable[[Value], Any]


class Declined(Exception):
    """Raised by a function that leaves this case to the body that ONNX defines for the operator."""


@dataclass(frozen=True)
class Operator:
    key: tuple[str, str]
    function: Callable[..., Any]
    since: int
    family: str
    differentiable: bool
    random: bool
    readers: Mapping[int, Reader]
    """For the inputs that may arrive as Python values, by position."""
    attributes: Mapping[str, frozenset[Any]]
    """The names that it takes, each with the alternatives of its annotation."""
    supplied: tuple[str, ...]
    renamed: Mapping[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        """Many of the functions are closures, which cannot be pickled."""
        return find, (*self.key, self.since)

    def reads_on_host(self, position: int) -> bool:
        return self.readers.get(position, _number_if_known) is not _number_if_known


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""By domain and name, the oldest form first."""
CALLS: dict[tuple[str, str], str] = {}
"""Operators that only run the subgraph in this attribute. They are inlined, as local functions are."""


def operator(
    *names: str,
    since: int = 1,
    domain: str = "",
    differentiable: bool = True,
    random: bool = False,
    renamed: Mapping[str, str] = {},
) -> Callable[[_Function], _Function]:
    """Register a function for the opsets from `since` until another form takes over.

    Args:
        differentiable: False if no gradient passes through, as for a comparison.
        random: True if it draws random numbers, so that it is never folded.
        renamed: The parameters for attributes whose names Python cannot have.
    """

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        kinds = {p.name: _alternatives(p.annotation) for p in parameters}
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        made = Operator(
            (domain, names[0]),
            function,
            since,
            function.__module__.rpartition(".")[2],
            differentiable,
            random,
            {index: _READERS[kinds[name]] for index, name in enumerate(positional) if kinds[name] in _READERS},
            {name: kind for name, kind in kinds.items() if name not in _SUPPLIED}
            | {name: kinds[own] for name, own in renamed.items()},
            tuple(name for name in _SUPPLIED if name in kinds),
            renamed,
        )
        for name in names:
            OPERATORS[domain, name] = sorted([*OPERATORS.get((domain, name), ()), made], key=lambda form: form.since)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    return next((form for form in reversed(OPERATORS.get((domain, name), ())) if form.since <= opset), None)


def _alternatives(annotation: Any) -> frozenset[Any]:
    several = typing.get_origin(annotation) in (UnionType, Literal)
    return frozenset(typing.get_args(annotation) if several else [annotation]) - {NoneType}


def _number(kind: type, value: Value) -> Any:
    """Some exporters write an omitted input as an empty tensor."""
    numbers = numbers_of(value)
    if len(numbers) > 1:
        raise ValueError(f"an input has {len(numbers)} values where one is needed")
    return kind(numbers[0]) if numbers else None


def _numbers(kind: type, value: Value) -> list[Any]:
    return list(map(kind, numbers_of(value)))


def _number_if_known(value: Value) -> Any:
    return value.numbers[0] if isinstance(value, Known) and value.tensor.ndim == 0 else value


_READERS: dict[frozenset[Any], Reader] = {
    frozenset([int]): partial(_number, int),
    frozenset([float]): partial(_number, float),
    frozenset([bool]): partial(_number, bool),
    frozenset([list[int]]): partial(_numbers, int),
    frozenset([list[float]]): partial(_numbers, float),
    frozenset([Tensor, float]): _number_if_known,
    frozenset([Tensor, bool]): _number_if_known,
}
