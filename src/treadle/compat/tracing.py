"""What TensorFlow fixes when it traces a function, although here the function's Python runs at every call."""

import dis
import functools
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import keras
import numpy as np
from torch import Tensor

from treadle.compat.patching import Function, is_script, monkeypatch
from treadle.errors import UnsupportedError

_CONSTANTS = (int, float, str, np.generic, np.ndarray, Tensor)
_ACTIVE: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class Trace:
    """Calls `function` with the numbers, strings, arrays and tensors that its global and enclosing names have now."""

    def __init__(self, function: Callable[..., Any], what: str) -> None:
        self._function, self._what = function, what
        self._draws: set[Hashable] = set()
        self._globals, self._cells = _constants_of(getattr(function, "__func__", function))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with activated(self):
            return self._as_traced()(*args, **kwargs)

    def note_draw(self, name: str, place: Hashable) -> None:
        if place in self._draws:
            raise UnsupportedError(
                f"{name} is called again in {self._what}, where TensorFlow would reuse its first result; "
                "use tf.random for new numbers, or draw them outside the function"
            )
        self._draws.add(place)

    def _as_traced(self) -> Callable[..., Any]:
        """Return the function or, if one of its names has another value by now, a copy that sees the earlier one."""
        plain: Any = getattr(self._function, "__func__", self._function)
        if not (self._globals or self._cells):
            return self._function
        cells = plain.__closure__ or ()
        same_globals = all(plain.__globals__.get(name) is value for name, value in self._globals.items())
        with suppress(ValueError):  # A cell has been emptied.
            if same_globals and all(cells[index].cell_contents is value for index, value in self._cells.items()):
                return self._function
        closure = tuple(CellType(self._cells[i]) if i in self._cells else cell for i, cell in enumerate(cells))
        names = plain.__globals__ if same_globals else plain.__globals__ | self._globals
        copy = FunctionType(plain.__code__, names, plain.__name__, plain.__defaults__, closure)
        copy.__kwdefaults__ = plain.__kwdefaults__
        return MethodType(copy, self._function.__self__) if isinstance(self._function, MethodType) else copy


def _constants_of(function: Any) -> tuple[dict[str, Any], dict[int, Any]]:
    """Return the constants that `function` only reads: its globals by name, and its closure's by position."""
    if not isinstance(function, FunctionType):
        return {}, {}
    used, names, cells = _names_by_opcode(function.__code__), {}, {}
    if not used["STORE_GLOBAL"]:  # An assignment would go to the copy of the globals.
        names = {name: function.__globals__[name] for name in used["LOAD_GLOBAL"] & function.__globals__.keys()}
    for index, cell in enumerate(function.__closure__ or ()):
        if function.__code__.co_freevars[index] not in used["STORE_DEREF"]:
            with suppress(ValueError):  # The cell is still empty.
                cells[index] = cell.cell_contents
    return _only_constants(names), _only_constants(cells)


def _only_constants(values: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in values.items() if isinstance(value, _CONSTANTS)}


@functools.lru_cache(maxsize=256)
def _names_by_opcode(code: CodeType) -> defaultdict[str, set[Any]]:
    used: defaultdict[str, set[Any]] = defaultdict(set)
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            for opcode, names in _names_by_opcode(instruction.argval).items():
                used[opcode] |= names
        elif isinstance(instruction.argval, str):
            used[instruction.opname].add(instruction.argval)
    return used


@contextmanager
def activated(trace: Trace | None) -> Iterator[None]:
    """Mark the block as part of `trace`, or with None as Python that TensorFlow also runs each time."""
    token = _ACTIVE.set(trace)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


@monkeypatch(keras.Layer, "_maybe_build")
def _build_outside_the_trace(build: Function, self: Any, call_spec: Any) -> None:
    if not self.built:
        with activated(None):
            build(self, call_spec)


def _watch(module: Any, name: str) -> None:
    draw = getattr(module, name)

    @functools.wraps(draw)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if (trace := _ACTIVE.get()) and is_script(caller := sys._getframe(1)):
            trace.note_draw(f"{module.__name__}.{name}", (caller.f_code, caller.f_lasti))
        return draw(*args, **kwargs)

    watched.__module__, watched.__qualname__ = module.__name__, name  # So that pickle finds it.
    setattr(module, name, watched)


for _name in ("choice", "randint", "random", "sample", "shuffle", "uniform"):
    _watch(random, _name)
    _watch(np.random, _name)
for _name in ("choices", "gauss", "normalvariate", "randrange"):
    _watch(random, _name)
for _name in ("beta", "binomial", "normal", "permutation", "rand", "randn", "random_sample", "standard_normal"):
    _watch(np.random, _name)
