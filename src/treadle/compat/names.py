"""The registry of emulated names: the module tree that scripts import, and the error for a name not in it."""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from treadle.errors import did_you_mean

PORTING = "See docs/porting.md in treadle's source"

ROOTS: dict[str, ModuleType] = {}
NAMES: dict[str, Any] = {}
"""Every registered value, by its full dotted name."""
HINTS: dict[str, Sequence[str]] = {}
"""For each function or class, the arguments that are accepted but have no effect."""

_NOT_EMULATED = ("compat", "distribute", "estimator", "io", "ragged", "signal", "sparse", "strings", "summary", "train")
"""Real TensorFlow modules that are not emulated. They are not typos, so they get no "did you mean" hint."""

_Value = TypeVar("_Value")


def missing_message(owner: str, name: str, known: Iterable[str] = ()) -> str:
    hint = "" if name in _NOT_EMULATED else did_you_mean(name, [word for word in known if not word.startswith("_")])
    return f"{owner}.{name} is not provided by `treadle run`{hint or '.'} {PORTING}"


def explain_missing_attributes(module: ModuleType) -> None:
    """Make the error for a missing attribute of `module` point to the porting guide."""

    def refuse(name: str) -> Any:
        raise AttributeError(missing_message(module.__name__, name, vars(module)))

    vars(module).setdefault("__getattr__", refuse)


def provide(value: _Value, *paths: str) -> _Value:
    """Register `value` under each dotted path. `tf` is short for `tensorflow`, and `keras` is the real package."""
    for path in paths:
        root, *packages, last = path.split(".")
        root = "tensorflow" if root == "tf" else root
        if root not in ROOTS:
            ROOTS[root] = sys.modules[root] if root == "keras" else _package(root)
        module = ROOTS[root]
        for name in packages:
            module = vars(module).setdefault(name, _package(f"{module.__name__}.{name}"))
        setattr(module, last, value)
        NAMES[".".join([root, *packages, last])] = value
    return value


def export(*paths: str) -> Callable[[_Value], _Value]:
    return lambda value: provide(value, *paths)


def provide_from(source: Any, names: Iterable[str], *modules: str) -> None:
    for name in names:
        provide(getattr(source, name), *(f"{module}.{name}" for module in modules))


def find(path: str) -> Any:
    """Return the value at a dotted path in the emulated module tree, or None."""
    root, *rest = path.split(".")
    value: Any = ROOTS.get(root)
    for name in rest:
        value = getattr(value, name, None)
    return value


def _package(name: str) -> ModuleType:
    module = ModuleType(name)
    module.__path__ = []
    explain_missing_attributes(module)
    return module
