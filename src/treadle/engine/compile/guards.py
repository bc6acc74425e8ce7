"""Guards on the Python values that a trace bakes into its graph, such as a dropout rate.

The values are collected from the attributes of a model's layers, and from the globals and closures of the user's
functions, a few references deep. A "holder" is any object, function or container that has such values.
"""

import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from treadle.engine.compile.torch_internals import module_hooks, non_persistent_buffers
from treadle.engine.core import Guarded

_MAX_DEPTH = 4
_MAX_ITEMS = 1000
_PLAIN = (Number, str, type(None))
_LIBRARIES = {"torch", "keras", "numpy", "treadle", *sys.stdlib_module_names} - {"types", "argparse"}
_MODULE_FIELDS = vars(nn.Module()).keys() - {"training"}


def _read(guarded: Guarded) -> dict[Any, Any]:
    holder = guarded.holder
    if isinstance(holder, nn.Module):
        own = {k: v for k, v in vars(holder).items() if k not in _MODULE_FIELDS and not guarded.skip(k)}
        return own | non_persistent_buffers(holder)
    if isinstance(holder, FunctionType):
        values = {name: holder.__globals__[name] for name in holder.__code__.co_names if name in holder.__globals__}
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):  # Reading a closure variable that is not yet assigned raises.
                values[name] = cell.cell_contents
        return values
    if isinstance(holder, (list, tuple, deque, dict)):
        if len(holder) > _MAX_ITEMS:
            return {"length": len(holder)}
        return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))
    return {key: value for key, value in vars(holder).items() if not guarded.skip(key)}


def _restore(holder: Any, old: dict[Any, Any], key: Any) -> None:
    """Undo a change to `key`, using `old`, an earlier result of `_read`. A new variable of a function becomes None."""
    if isinstance(holder, FunctionType):
        cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
        if key in cells:
            cells[key].cell_contents = old.get(key)
        else:
            holder.__globals__[key] = old.get(key)
    elif isinstance(holder, (list, deque, dict)):
        if old.keys() == {"length"} and len(holder) > _MAX_ITEMS:
            while len(holder) > old["length"]:
                holder.popitem() if isinstance(holder, dict) else holder.pop()
        else:
            holder.clear()
            holder.update(old) if isinstance(holder, dict) else holder.extend(old.values())
    elif key in old:
        setattr(holder, key, old[key])
    else:
        delattr(holder, key)


def code_of(holder: Any) -> list[Any]:
    """Return the functions that run when the holder is called."""
    found = [getattr(type(holder), name, None) for name in ("forward", "call", "__call__")]
    if isinstance(holder, nn.Module):
        found += module_hooks(holder)
    return found


def snapshot(roots: Iterable[Guarded]) -> list[object]:
    """Return the guarded values. A graph can be reused while this equals the snapshot from when it was traced."""
    return [(key, _identify(value)) for _, values in _walk(roots) for key, value in values.items()]


@contextmanager
def forbid_mutation(roots: Iterable[Guarded]) -> Iterator[None]:
    """If the block changes a guarded value, undo the change and raise.

    A graph replays tensor operations only. It would never advance a counter or append to a list.
    """
    before, changed = list(_walk(roots)), []
    try:
        yield
    finally:
        for guarded, old in before:
            new = _read(guarded)
            for key in new | old:
                if key not in new or key not in old or _identify(new[key]) != _identify(old[key]):
                    _restore(guarded.holder, old, key)
                    changed.append(_join(guarded.name, key))
    if changed:
        raise RuntimeError(f"it changes the Python value {changed[0]}")


def _identify(value: object) -> object:
    """Return the form in which a guard compares `value`. A tensor gives its id, since a graph reads its live data."""
    if isinstance(value, _PLAIN):
        return repr(value)
    return id(value) if isinstance(value, (Tensor, FunctionType, nn.Module)) else type(value)


def _join(name: str, key: object) -> str:
    return f"{name}.{key}".lstrip(".") if isinstance(key, str) else name


def _walk(roots: Iterable[Guarded]) -> Iterator[tuple[Guarded, dict[Any, Any]]]:
    queue = deque((root, 0) for root in roots)
    seen = {id(root.holder) for root, _ in queue}
    while queue:
        guarded, depth = queue.popleft()
        values = _read(guarded)
        yield guarded, values
        if depth < _MAX_DEPTH:
            for key, value in (*values.items(), *((None, function) for function in code_of(guarded.holder))):
                for holder in _holders(value):
                    if id(holder) not in seen:
                        seen.add(id(holder))
                        queue.append((Guarded(_join(guarded.name, key), holder), depth + 1))


def _holders(value: Any) -> Iterable[Any]:
    """Return the holders to search for more guarded values, given `value`. Those from `_LIBRARIES` are skipped."""
    if isinstance(value, (*_PLAIN, Tensor, type, ModuleType)):
        return ()
    if isinstance(value, functools.partial):
        return (*_holders(value.func), value.args, value.keywords)
    if isinstance(value, MethodType):
        return (*_holders(value.__func__), *_holders(value.__self__))
    if isinstance(value, (list, tuple, deque, dict)):
        return (value,)
    package = str(getattr(value if isinstance(value, FunctionType) else type(value), "__module__", "")).split(".")[0]
    return (value,) if package not in _LIBRARIES and isinstance(getattr(value, "__dict__", None), Mapping) else ()
