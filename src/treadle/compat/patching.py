"""Helpers that patch a library's functions, and translate Keras 2's arguments to Keras 3's."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from treadle.compat.names import HINTS
from treadle.errors import UnsupportedError

Function = Callable[..., Any]
LIBRARIES = ("keras", "torch", "treadle")


@dataclass(frozen=True)
class ArgumentMap:
    """How one function's Keras 2 arguments map to Keras 3's. Keras 3's keywords pass through unchanged."""

    order: Sequence[str] | None = None
    """Keras 2's positional parameters, if their order differs in Keras 3."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    converted: Mapping[str, Function] = field(default_factory=dict)
    """Functions that convert an argument's value, by its Keras 3 name. Positional arguments need `order` to be set."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that Keras 3 removed, each with the only value that is still accepted."""
    hints: Sequence[str] = ()
    """Arguments that are accepted and ignored."""

    def translate(self, what: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self.order is not None:
            if len(args) > len(self.order):
                raise TypeError(f"{what} takes {len(self.order)} positional arguments here; give the others by name")
            args, kwargs = (), dict(**dict(zip(self.order, args, strict=False)), **kwargs)
        for name in self.only.keys() & kwargs.keys():
            if kwargs[name] != self.only[name]:
                raise UnsupportedError(f"{what} does not support {name}={kwargs[name]!r}: Keras 3 has no equivalent")
        kept = {self.renamed.get(k, k): v for k, v in kwargs.items() if k not in self.only and k not in self.hints}
        kept = {**self.defaults, **kept}
        return args, kept | {name: self.converted[name](kept[name]) for name in self.converted.keys() & kept.keys()}

    def wrap(self, what: str, function: Function, *, method: bool = False) -> Function:
        if self.hints:
            HINTS[what] = self.hints

        def call(*args: Any, **kwargs: Any) -> Any:
            positional, named = self.translate(what, args[method:], kwargs)
            return function(*args[:method], *positional, **named)

        return _copy_metadata(function, call)

    def patch(self, cls: type, name: str = "__init__", what: str | None = None) -> None:
        what = what or (cls.__name__ if name == "__init__" else name)
        setattr(cls, name, self.wrap(what, getattr(cls, name), method=True))


def monkeypatch(owner: Any, name: str) -> Callable[[Function], Function]:
    """Decorator that monkey-patches `owner.name` with a function that gets the original as its first argument."""

    def replace(wrapper: Function) -> Function:
        original = getattr(owner, name)
        setattr(owner, name, _copy_metadata(original, lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
        return wrapper

    return replace


def is_script(frame: FrameType) -> bool:
    """Whether `frame` runs the user's code, which expects Keras 2."""
    return frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES


def patch_for_scripts(cls: type, name: str, get: Function) -> None:
    """Make a property return `get(self)` to the user's code only."""
    original = getattr(cls, name)
    setattr(cls, name, original.getter(lambda self: (get if is_script(sys._getframe(1)) else original.fget)(self)))


def _copy_metadata(original: Function, function: Function) -> Function:
    functools.update_wrapper(function, original, updated=() if isinstance(original, type) else ("__dict__",))
    if original.__name__ == "__init__":
        # Set the signature, because Keras builds a layer's config with `getfullargspec`, which ignores `__wrapped__`.
        vars(function)["__signature__"] = inspect.signature(original)
    return function
