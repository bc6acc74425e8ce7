"""Translates the arguments of a call from their Keras 2 form."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.compat.names import HINTS
from treadle.errors import UnsupportedError

Function = Callable[..., Any]


@dataclass(frozen=True)
class Spelling:
    """A call that uses Keras 3's keywords passes through unchanged."""

    order: Sequence[str] | None = None
    """The positional arguments, where their order has changed."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    converted: Mapping[str, Function] = field(default_factory=dict)
    """By the new name. Only keywords and the arguments in `order` are seen."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that are gone, each with the value that needs no translation. Any other is refused."""
    hints: Sequence[str] = ()

    def translate(self, what: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self.order is not None:
            if len(args) > len(self.order):
                raise TypeError(f"{what} takes {len(self.order)} positional arguments here; give the others by name")
            args, kwargs = (), dict(**dict(zip(self.order, args, strict=False)), **kwargs)
        for name in self.only.keys() & kwargs.keys():
            if kwargs[name] != self.only[name]:
                raise UnsupportedError(f"{what} does not support {name}={kwargs[name]!r}: Keras 3 has no equal")
        kept = {self.renamed.get(k, k): v for k, v in kwargs.items() if k not in self.only and k not in self.hints}
        kept = {**self.defaults, **kept}
        return args, kept | {name: self.converted[name](kept[name]) for name in self.converted.keys() & kept.keys()}

    def wrap(self, what: str, function: Function, *, method: bool = False) -> Function:
        if self.hints:
            HINTS[what] = self.hints

        def call(*args: Any, **kwargs: Any) -> Any:
            positional, named = self.translate(what, args[method:], kwargs)
            return function(*args[:method], *positional, **named)

        return _in_place_of(function, call)

    def teach(self, cls: type, name: str = "__init__", what: str | None = None) -> None:
        what = what or (cls.__name__ if name == "__init__" else name)
        setattr(cls, name, self.wrap(what, getattr(cls, name), method=True))


def around(owner: Any, name: str) -> Callable[[Function], Function]:
    """Replace a method, or a function of a module, by one that gets the original as its first argument."""

    def replace(outer: Function) -> Function:
        original = getattr(owner, name)
        setattr(owner, name, _in_place_of(original, lambda *args, **kwargs: outer(original, *args, **kwargs)))
        return getattr(owner, name)

    return replace


def _in_place_of(original: Function, function: Function) -> Function:
    functools.update_wrapper(function, original, updated=() if isinstance(original, type) else ("__dict__",))
    if original.__name__ == "__init__":
        # Keras makes a layer's config with `getfullargspec`, which does not look through `__wrapped__`.
        vars(function)["__signature__"] = inspect.signature(original)
    return function
