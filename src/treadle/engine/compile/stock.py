"""Recognises stock code, and takes a snapshot of the Python values that it reads.

Stock code is `torch.nn`'s layers and functions, Keras, and treadle. It reads only its arguments and its own attributes,
so `make_fx` can trace it and a snapshot of those attributes guards the graph. The test is an allowlist: one value of
any other kind, such as a hook, a lambda or a subclass, and the code is not stock.
"""

import inspect
import itertools
import operator
import re
import sys
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.engine.compile.torch_internals import MODULE_TABLES, global_module_hooks
from treadle.engine.core import Guarded

PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    slice,
    EllipsisType,
    Enum,
    np.number,
    np.bool_,
    torch.dtype,
    torch.device,
)
"""The types of immutable values that a graph may bake in, and that `repr` tells apart."""
PLAIN_TENSORS = (Tensor, nn.Parameter)
"""Compare with `type`: any other subclass can run code of its own in each operator."""

_OURS = {"treadle", "popart"}
_STOCK = {"keras", *_OURS}
_HELPERS = {"torch", "typing_extensions", *_STOCK, *sys.stdlib_module_names}
"""The packages that a stock class may take a base class, method or decorator from."""
_NUMBER = re.compile(r"True|False|-?\d+[.e][\de+-]+")
_MODULE_FIELDS = vars(nn.Module()).keys() - {"training"}


class Snapshot:
    """The values reachable from `roots`. Two snapshots are equal if stock code computes the same under both."""

    def __init__(self, roots: Iterable[Guarded]) -> None:
        self.unknown: str | None = None
        """Describes the first value that is not stock, if there is one."""
        self._plain: list[str] = []
        self._objects: list[object] = []
        self._containers: list[Iterable[object]] = []
        self._contents: list[object] = []
        self._skipped: set[int] = set()
        """The indices in `_contents` of attributes that the code does not read."""
        self._arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
        self._functions: list[tuple[Any, str, object, object]] = []
        roots = list(roots)
        self._seen = {id(root.holder): (index, root.holder) for index, root in enumerate(roots)}
        for root in roots:
            self._read(root)
        self._check_functions()
        self.text = " ".join(filter(_NUMBER.fullmatch, self._plain))
        """The floats and flags. Unlike names and ids, they are the same when the model is built again."""
        del self._seen, self._functions

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._plain == other._plain and identical(self._objects, other._objects)

    def is_current(self) -> bool:
        """Return whether each dict and list that was read still holds the same objects. Far faster than a new walk."""
        before, now = self._contents, list(itertools.chain.from_iterable(self._containers))
        if not identical(before, now):
            changed = itertools.compress(itertools.count(), map(operator.is_not, before, now))
            if len(before) != len(now) or not self._skipped.issuperset(changed):
                return False
            self._contents = now
        return not self._arrays or all(array.tobytes() == data for array, data in self._arrays)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, PLAIN):
            self._plain.append(repr(value))
        elif type(value) is tuple or self._is_new(value):
            self._read(Guarded(name, value))
        else:
            self._plain.append(f"#{self._seen[id(value)][0]}")

    def _watch(self, container: Iterable[object]) -> int:
        """Add a container for `is_current` to check, and return the index of its first item in `_contents`."""
        start = len(self._contents)
        self._containers.append(container)
        self._contents += container
        return start

    def _is_new(self, value: object) -> bool:
        count = len(self._seen)
        return self._seen.setdefault(id(value), (count, value))[0] == count

    def _read(self, guarded: Guarded) -> None:
        name, value = guarded.name, guarded.holder
        self._plain.append(type(value).__name__)
        if type(value) in PLAIN_TENSORS or isinstance(value, np.dtype):
            self._objects.append(value)  # A graph reads a tensor's live data, so only its identity counts.
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self._arrays.append((value, value.tobytes()))
            self._plain.append(repr((value.shape, value.dtype, value.tobytes())))
        elif isinstance(value, (dict, list, tuple, set, frozenset, deque)) and package_of(type(value)) in _HELPERS:
            self._read_container(guarded)
        elif isinstance(value, MethodType):
            self._visit(name, (value.__func__, value.__self__))
        elif type(value) is partial:
            self._visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, (FunctionType, BuiltinFunctionType, type, ModuleType)):
            self._read_code(name, value)
        elif package_of(type(value)) in _OURS and not callable(value):
            self._objects.append(value)  # An ONNX graph, a queue or the like, which user code does not edit.
        else:
            self._read_object(guarded)

    def _read_container(self, guarded: Guarded) -> None:
        value = guarded.holder
        self._plain.append(str(len(value)))
        if isinstance(value, dict):
            self._read_table(guarded, value)
            return
        self._watch(value)
        for item in value:
            self._visit(guarded.name, item)

    def _read_table(self, guarded: Guarded, table: dict[Any, Any], ignored: Container[str] = ()) -> None:
        for index, (key, value) in enumerate(list(table.items()), self._watch(table.values())):
            if key in ignored:
                continue
            if guarded.skip(key):
                self._skipped.add(index)
            else:
                self._visit(guarded.name, key)
                self._visit(f"{guarded.name}.{key}".lstrip(".") if isinstance(key, str) else guarded.name, value)

    def _read_code(self, name: str, code: Any) -> None:
        self._objects.append(code)
        package = package_of(code)
        if isinstance(code, FunctionType) and package in _STOCK:
            for cell in code.__closure__ or ():
                with suppress(ValueError):  # The variable has not been assigned.
                    self._visit(name, cell.cell_contents)
        elif isinstance(code, FunctionType):
            if package != "torch" or vars(nn.functional).get(code.__name__) is not code:
                self._refuse(name, code)
        elif package not in ({"torch"} if isinstance(code, BuiltinFunctionType) else _HELPERS):
            self._refuse(name, code)

    def _read_object(self, guarded: Guarded) -> None:
        name, value, cls = guarded.name, guarded.holder, type(guarded.holder)
        self._objects.append(cls)
        if package_of(cls) in _STOCK or cls.__module__.startswith("torch.nn.modules."):
            for base in cls.__mro__[:-1]:
                self._read_namespace(name, base)
        else:
            self._refuse(name, cls)
            if not isinstance(value, nn.Module):
                return
            # Still read its mode, settings and submodules, which decide the shapes that a pipeline's stages send.
            guarded = Guarded(name, value, lambda key: not isinstance(vars(value)[key], (*PLAIN, tuple)))
        is_module = isinstance(value, nn.Module)
        self._read_table(guarded, getattr(value, "__dict__", {}), _MODULE_FIELDS if is_module else ())
        if is_module:
            for table in MODULE_TABLES:
                self._visit(name, vars(value)[table])
            if id(nn.functional) not in self._seen:
                self._read_namespace(name, nn.functional)
                self._visit("a global module hook", global_module_hooks())

    def _read_namespace(self, name: str, namespace: type | ModuleType) -> None:
        """Note the functions of a stock class or module, for `_check_functions`."""
        if not self._is_new(namespace):
            return
        if package_of(namespace) not in _HELPERS:
            self._refuse(name, namespace)
        members: Mapping[str, Any] = vars(namespace)
        self._watch(members.values())
        for key, member in list(members.items()):
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if callable(function) and not isinstance(function, type):
                self._functions.append((namespace, key, function, inspect.unwrap(function)))

    def _check_functions(self) -> None:
        """Refuse a monkey patch, unless no method calls it. transformers, for one, adds a method to `nn.Module`."""
        called = {"forward", "call"}
        for *_, unwrapped in self._functions:
            if isinstance(unwrapped, FunctionType) and package_of(unwrapped) in _HELPERS:
                called.update(_names_in(unwrapped.__code__))
        for namespace, key, function, unwrapped in self._functions:
            is_special = key.startswith("__")
            if is_special or key in called or namespace is nn.functional:
                if not is_special:  # Dynamo wraps `Module.__init__` when it first runs.
                    self._objects.append(function)
                if isinstance(function, partial) or not {package_of(function), package_of(unwrapped)} <= _HELPERS:
                    self._refuse(f"{namespace.__name__}.{key}", function)

    def _refuse(self, name: str, code: Any) -> None:
        label = getattr(code, "__name__", type(code).__name__)
        self.unknown = self.unknown or (f"{label} (in {name})" if name else label)


def package_of(code: Any) -> str:
    """Return the top-level package that defines a function, class or module. `functools.wraps` cannot disguise it."""
    if isinstance(code, FunctionType):
        module = code.__globals__.get("__name__")
    elif isinstance(code, ModuleType):
        module = code.__name__
    else:
        module = getattr(code, "__module__", None) or type(code).__module__
    return str(module).partition(".")[0]


def _names_in(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(map(_names_in, nested))]


def identical(some: Sequence[object], others: Sequence[object]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))
