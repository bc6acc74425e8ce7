"""A snapshot of the Python values that a model's code can change, so that a trial pass can be undone."""

import functools
import pickle
import random
import sys
import sysconfig
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LIBRARIES = {"torch", "keras", "numpy", "treadle", *sys.stdlib_module_names}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_HOLDERS = nn.Module, SimpleNamespace, Namespace, UserDict, UserList
_ATOMS = {int, float, bool, str, bytes, type(None)}
_MAX_ITEMS = 10_000
"""A longer container is taken for data. It is copied, but its items are not searched."""
_MAX_BYTES = 64 << 20
"""The limit on copies of arrays and tensors, since a hook's closure may lead to the whole dataset."""
_MISSING = object()


class PythonState:
    """Follows attributes, containers and closures from `roots`, and the globals and classes of the user's own code.

    It holds the generators of Python, NumPy and torch among them, and Python's and NumPy's global ones. It does not
    look into iterators, parameters' values, or a library's other objects, such as loggers.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.generators: list[Any] = [random, np.random]
        self._undo: list[Callable[[], object]] = []
        self._undo_parameters: list[Callable[[], object]] = []
        self._bytes = 0
        seen, queue = dict[int, Any](), deque(roots)
        while queue:
            if type(item := queue.popleft()) not in _ATOMS and id(item) not in seen:
                seen[id(item)] = item
                queue.extend(self._save(item))
        self._initial = self._latest = [generator_state(generator) for generator in self.generators]

    def restore(self, *, parameters: bool = True) -> None:
        """Put every value back. With `parameters`, that includes undoing assignments to a parameter's `.data`."""
        for undo in self._undo + self._undo_parameters * parameters:
            undo()
        for generator, state in zip(self.generators, self._initial, strict=True):
            if generator_state(generator) != state:
                set_generator_state(generator, state)

    def newly_used_generators(self) -> list[int]:
        """Return the indices of the `generators` that have been drawn from since the last call, or the snapshot."""
        before, self._latest = self._latest, [generator_state(generator) for generator in self.generators]
        return [index for index, state in enumerate(before) if state != self._latest[index]]

    def _save(self, item: Any) -> Iterable[Any]:
        """Note how to restore `item` itself, and return the objects that it refers to."""
        if isinstance(item, (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)):
            self.generators += [] if isinstance(item, random.SystemRandom) else [item]
        elif isinstance(item, (Tensor, np.ndarray)):
            self._save_array(item)
        elif isinstance(item, FunctionType):
            return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, *self._save_globals(item)]
        elif isinstance(item, (MethodType, BuiltinMethodType, staticmethod, classmethod, property, functools.partial)):
            return [getattr(item, name, None) for name in ("__self__", "__func__", "fget", "func", "args", "keywords")]
        elif isinstance(item, CellType):
            with suppress(ValueError):  # The variable is not yet assigned.
                self._undo.append(functools.partial(setattr, item, "cell_contents", item.cell_contents))
                return [item.cell_contents]
        elif isinstance(item, type):
            if _is_users_class(item):
                return [*item.__bases__, *self._save_attributes(item, None)]
        elif not isinstance(item, ModuleType):
            return [*self._save_items(item), *self._save_object(item)]
        return ()

    def _save_object(self, item: Any) -> Iterator[Any]:
        if not (isinstance(item, _HOLDERS) or _is_users_class(type(item))):
            return
        yield from (type(item), getattr(item, "__dict__", None))
        for kind in type(item).__mro__:
            for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
                with suppress(AttributeError):  # The slot is empty.
                    if isinstance(slot, MemberDescriptorType):
                        self._undo.append(functools.partial(slot.__set__, item, value := slot.__get__(item)))
                        yield value

    def _save_items(self, item: Any) -> Iterable[Any]:
        if not isinstance(item, (dict, list, set, deque)):
            return item if isinstance(item, tuple) and len(item) <= _MAX_ITEMS else ()
        before = _items(item)

        def undo() -> None:
            if len(now := _items(item)) != len(before) or any(x is not y for x, y in zip(now, before, strict=True)):
                item.clear()
                if isinstance(item, dict):
                    for key, value in zip(before[::2], before[1::2], strict=True):
                        item[key] = value
                else:
                    (item.update if isinstance(item, set) else item.extend)(before)

        self._undo.append(undo)
        return before if len(item) <= _MAX_ITEMS else ()

    def _save_globals(self, function: FunctionType) -> Iterator[Any]:
        if not _is_users(function.__code__.co_filename, function.__module__):
            return
        names, namespace = _names_in(function.__code__), function.__globals__
        before = {name: namespace.get(name, _MISSING) for name in names}

        def undo() -> None:
            for name, value in before.items():
                namespace.pop(name, None) if value is _MISSING else namespace.update({name: value})

        self._undo.append(undo)
        yield vars(function)
        for value in before.values():
            if isinstance(value, ModuleType) and _is_users(vars(value).get("__file__"), value.__name__):
                yield from self._save_attributes(value, names)
            yield value

    def _save_attributes(self, holder: type | ModuleType, names: Iterable[str] | None) -> Iterable[Any]:
        def read() -> dict[str, Any]:
            return {name: vars(holder)[name] for name in names or vars(holder) if name in vars(holder)}

        def undo() -> None:
            now = read()
            for name in now | before:
                if name not in before:
                    delattr(holder, name)
                elif now.get(name, _MISSING) is not before[name]:
                    setattr(holder, name, before[name])

        before = read()
        self._undo.append(undo)
        return before.values()

    def _save_array(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            if array.flags.writeable and self._may_copy(array.nbytes):
                self._undo.append(functools.partial(np.copyto, array, array.copy()))
            return
        if type(array) in (Tensor, nn.Parameter) and array.layout == torch.strided and not array.is_inference():
            data = array.data
            undo = self._undo if type(array) is Tensor else self._undo_parameters
            undo.append(functools.partial(setattr, array, "data", data))
            if type(array) is Tensor and array.is_contiguous() and self._may_copy(array.nbytes):
                self._undo.append(functools.partial(data.copy_, data.clone()))

    def _may_copy(self, size: int) -> bool:
        fits = self._bytes + size <= _MAX_BYTES
        self._bytes += size * fits
        return fits


def generator_state(generator: Any) -> bytes:
    """Return the state of one of `PythonState.generators`, in a form that can be compared and pickled."""
    if isinstance(generator, torch.Generator):
        return pickle.dumps(generator.get_state().numpy())
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False))


def set_generator_state(generator: Any, state: bytes) -> None:
    value = pickle.loads(state)
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(value))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = value
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(value)


def _items(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _names_in(code: CodeType) -> list[str]:
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return [*code.co_names, *nested]


def _is_users_class(kind: type) -> bool:
    return _is_users(getattr(sys.modules.get(kind.__module__), "__file__", None), kind.__module__)


def _is_users(file: str | None, module: str | None) -> bool:
    """Return whether code is not a library's, whose globals hold registries and caches that must not be rewound."""
    return str(module).partition(".")[0] not in _LIBRARIES and not str(file).startswith(_INSTALLED)
