"""Finds the random number generators that an object may draw from, and saves and restores their states."""

import functools
import itertools
import json
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

States = dict[str, Any]

_GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator
_LEAVES = int, float, str, bytes, type(None), Tensor, np.ndarray, np.generic, ModuleType, random.SystemRandom
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "treadle"}
"""Their code has no generators of its own besides the global ones, so it is not searched. Their objects are."""
_MAX_OBJECTS = 20_000
_MAX_ITEMS = 256


class Generators:
    """The global generators of torch, NumPy and Python, and those that `root` or its code refers to.

    Each is named by its path from `root`, which is the same in another process that builds the same objects.
    """

    def __init__(self, root: object) -> None:
        self._found: dict[str, Any] = {"torch": torch.default_generator, "numpy": np.random, "python": random}
        if torch.cuda.is_initialized():
            self._found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        self._found |= _search(root)

    def states(self) -> States:
        return {path: _get_state(generator) for path, generator in self._found.items()}

    def restore(self, states: States) -> None:
        for path, generator in self._found.items():
            if path in states:
                _set_state(generator, states[path])


def pack(states: Mapping[Any, Any]) -> Tensor:
    """Return nested states as compressed JSON in one tensor, since a checkpoint's index is no place for long arrays."""
    text = json.dumps(states, default=lambda array: array.tolist())
    return torch.frombuffer(bytearray(zlib.compress(text.encode(), 1)), dtype=torch.uint8)


def unpack(packed: Tensor) -> States:
    return json.loads(zlib.decompress(packed.numpy().tobytes()))


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _search(root: object) -> Iterator[tuple[str, Any]]:
    """Search breadth first, so that the limit on the number of objects cuts off only the most distant ones."""
    queue, seen = deque([("", root)]), {id(root): root}
    while queue:
        path, value = queue.popleft()
        if issubclass(type(value), _GENERATORS):  # Not `isinstance`, which would wake a lazy proxy.
            yield path, value
        elif len(seen) < _MAX_OBJECTS:
            for name, child in _references(value):
                if id(child) not in seen and not issubclass(type(child), _LEAVES):
                    seen[id(child)] = child
                    queue.append((f"{path}.{name}", child))


def _references(value: Any) -> Iterable[tuple[object, object]]:
    kind = type(value)
    if issubclass(kind, type):
        return () if _is_library(value.__module__) else [*vars(value).items(), ("__bases__", value.__bases__)]
    if kind is FunctionType:
        return _function_references(value)
    found: list[tuple[object, object]] = [("__class__", kind)]
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), _MAX_ITEMS))
        found += [(key, item) for key, item in items if type(key) in (str, int)]
    elif kind in (list, tuple):
        found += enumerate(value[:_MAX_ITEMS])
    elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property, functools.partial):
        names = "__self__", "__func__", "fget", "func", "args", "keywords"
        found += [(name, getattr(value, name, None)) for name in names]
    with suppress(AttributeError):
        found += object.__getattribute__(value, "__dict__").items()
    return found


def _function_references(function: FunctionType) -> Iterator[tuple[object, object]]:
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    names = [] if _is_library(function.__module__) else list(dict.fromkeys(_names_in(function.__code__)))
    for name in names:
        yield name, (value := function.__globals__.get(name))
        if type(value) is ModuleType and not _is_library(value.__name__):
            yield from ((f"{name}.{attribute}", vars(value).get(attribute)) for attribute in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
