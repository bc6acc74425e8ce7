"""The tree of modules that scripts import, and the error for a name that is not in it."""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from treadle.errors import nearest

PORTING = "See docs/porting.md in treadle's source"

ROOTS: dict[str, ModuleType] = {}
NAMES: dict[str, Any] = {}
"""All that has been provided, by its full name."""
HINTS: dict[str, Sequence[str]] = {}
"""The arguments that have no effect, by what takes them."""

_ABSENT = ("compat", "distribute", "estimator", "io", "ragged", "signal", "sparse", "strings", "summary", "train")
"""These are TensorFlow's, and no misspelling of anything."""

_Value = TypeVar("_Value")


def missing(owner: str, name: str, known: Iterable[str] = ()) -> str:
    hint = "" if name in _ABSENT else nearest(name, [word for word in known if not word.startswith("_")])
    return f"{owner}.{name} is not provided by `treadle run`{hint or '.'} {PORTING}"


def explain_missing(module: ModuleType) -> None:
    """Have the module's unknown attributes point to the porting page."""

    def refuse(name: str) -> Any:
        raise AttributeError(missing(module.__name__, name, vars(module)))

    vars(module).setdefault("__getattr__", refuse)


def provide(value: _Value, *paths: str) -> _Value:
    """Give `value` each of these dotted names. `tf` stands for `tensorflow`, and `keras` is the real package."""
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
    """Return what a dotted name stands for, or None."""
    root, *rest = path.split(".")
    found: Any = ROOTS.get(root)
    for name in rest:
        found = getattr(found, name, None)
    return found


def _package(name: str) -> ModuleType:
    module = ModuleType(name)
    module.__path__ = []
    explain_missing(module)
    return module
