"""Follows a torch module's own `forward`, and names its tensors in a way that every process agrees on."""

import hashlib
import sys
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import Frame, TorchDispatchMode, expand, is_in_place, name_of, pytree, tensors_in
from treadle.engine.step import (
    ForwardBackward,
    disable_dispatch_modes,
    disable_torch_function,
    generator_state,
    is_random,
    is_uninitialised,
    is_view,
    named_arguments,
    operands,
    storage_of,
    written_tensors,
)

Name = tuple[str, int, str, int, int]
"""(a module's path, which call of it, a function that it called or "return", which call of that, which result).

Counting within each module call keeps a name the same when another module takes another branch.
"""

_METADATA = {"shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_nested", "grad_fn"}
_METADATA |= {"size", "dim", "numel", "__len__", "stride", "is_contiguous", "is_floating_point", "_set_grad_enabled"}
_PLAIN = (bool, int, float, complex, str, type(None), type(...), np.generic, torch.dtype, torch.memory_format)
_READERS = {"tolist", "numpy", "__array__", "__repr__", "__format__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


class CallFollower(ABC):
    """Sees each torch function that the model calls, each operator that those run, and where each stage group starts.

    A tensor is *derived* if it depends on the inputs, weights, buffers or the pass's random numbers. Any other, such as
    a table of positions, every process can compute for itself.
    """

    def __init__(self, step: ForwardBackward, groups: Sequence[range], written_by: WeakIdKeyDictionary) -> None:
        assert step.marked
        self.step, self.marked, self.groups = step, step.marked, groups
        self.group = 0
        self.names = WeakIdKeyDictionary()  # Each tensor's latest `Name`.
        self.tensors = WeakValueDictionary[Name, Tensor]()
        self.lineage = WeakIdKeyDictionary()
        """For each tensor, a hash of all the calls and Python values that led to it."""
        self.by_lineage = WeakValueDictionary[int, Tensor]()
        self.written_by = written_by
        self.derived = WeakIdKeyDictionary()  # By storage, as is the next.
        self.stored = WeakIdKeyDictionary()
        self.in_call = False
        self.current_call = 0
        """The hash of the torch function that is running, or 0."""
        self._scopes = [("", 0)]
        self._counts = Counter[object]()

    @property
    def module(self) -> str:
        return self._scopes[-1][0] or "the model"

    @abstractmethod
    def call(self, function: Any, args: Any, kwargs: Any, read: list[Tensor]) -> Any:
        """Run a torch function. `read` are the derived tensors whose values it gives to Python without an operator."""

    @abstractmethod
    def note_call(self, call: int, label: str, *, writes: bool) -> None:
        """Called with a hash of each call, its Python values and its tensors' lineage, before it runs."""

    @abstractmethod
    def dispatch(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], derived: bool) -> Any:
        """Run an operator. `derived` says whether its results are."""

    @abstractmethod
    def start_group(self, index: int) -> None:
        """Called just before `group` changes."""

    def enter_module(self, arguments: Any) -> None:
        return

    def named(self, tensor: Tensor, name: Name) -> None:
        """Called when a torch function or a module has returned a tensor, and for the inputs."""
        return

    def is_derived(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self.derived

    @contextmanager
    def following(self, inputs: Any) -> Iterator[None]:
        """Enter this while the frame is bound. It may last through the loss."""
        with disable_torch_function():
            for path, tensor in (self.step.program.weights() | self.step.program.state()).items():
                self.stored[storage_of(tensor)] = self.derived[storage_of(tensor)] = True
                self.lineage[tensor] = digest(path, id)
            for tensor in tensors_in(expand(inputs)):
                self.derived[storage_of(tensor)] = True
            self._name_results("input", expand(inputs))
        with ExitStack() as stack:
            for path, module in self.marked.model.named_modules():
                enter = partial(self._enter, path)
                stack.enter_context(nn.Module.register_forward_pre_hook(module, enter, with_kwargs=True))
                stack.enter_context(nn.Module.register_forward_hook(module, self._leave))
            stack.enter_context(self.marked.marking(self._start_stage))
            stack.enter_context(_Operators(self._dispatch))
            stack.enter_context(_Functions(self._call))
            yield

    def _start_stage(self, stage: int, arguments: Any) -> None:
        index = next(index for index, stages in enumerate(self.groups) if stage in stages)
        if index > self.group:
            with self._unseen():
                # Add names that stay the same whichever branch has computed the tensor.
                for label, tensors in (*_local_variables(), ("argument", tensors_in(expand(arguments)))):
                    self.tensors.update({("", index, label, 0, n): tensor for n, tensor in enumerate(tensors)})
                self.start_group(index)
            self.group = index

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._counts[path] += 1
        self._scopes.append((path, self._counts[path]))
        with self._unseen():
            self.enter_module((args, kwargs))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        with self._unseen():
            self._name_results("return", expand(output))
        self._scopes.pop()

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.in_call or (label := name_of(function)) in _METADATA:
            return function(*args, **kwargs)
        read = [args[0]] if label in _READERS else []
        if label in _FROM_LISTS:
            read = tensors_in([value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple))])
        writes = is_in_place(function) or label == "__set__" or bool(kwargs.get("inplace")) or "out" in kwargs
        self.in_call = True
        try:
            with disable_torch_function():
                read = list(filter(self.is_derived, read))
                self.current_call = call = self._hash((self.module, label, args, kwargs))
            self.note_call(call, label, writes=writes)
            result = self.call(function, args, kwargs, read)
            with disable_torch_function():
                self._name_results(label, result, call)
        finally:
            self.in_call, self.current_call = False, 0
        return result

    def _hash(self, call: object) -> int:
        def identify(tensor: Tensor) -> object:
            if tensor in self.lineage:
                return self.lineage[tensor], tuple(tensor.shape)
            # A tensor that a later stage left on the model in an earlier pass is known only where that stage ran.
            return tuple(tensor.shape), self.written_by.get(storage_of(tensor), 0) > self.group

        self._counts[first := digest(call, identify)] += 1
        return digest((first, self._counts[first]), id)

    def _dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if getattr(operator, "namespace", "") == "prim":  # A fake tensor's device.
            return operator(*args, **kwargs)
        with disable_torch_function():
            inputs = operands(args, kwargs)
            if (
                not self.in_call and operator is torch.ops.aten.lift_fresh.default
            ):  # No function mode sees `from_numpy`.
                with disable_dispatch_modes():
                    values = inputs[0].numpy() if type(inputs[0]) is Tensor else None
                self.note_call(self._hash(values), "from_numpy", writes=True)
            keyed = is_random(operator, args, kwargs) and not generator_of(operator, args, kwargs)
            # An empty tensor counts, since a native kernel may be about to fill it from derived ones.
            derived = keyed or is_uninitialised(operator) or any(map(self.is_derived, inputs))
            result = self.dispatch(operator, args, kwargs, inputs, derived)
            if derived and not is_view(operator):
                for tensor in (*operands(result), *written_tensors(operator, args, kwargs)):
                    self.derived[storage_of(tensor)] = True
            # TorchScript and autograd Functions run operators with no torch function around them.
            if not self.in_call and operator is not torch.ops.aten.detach.default:
                self._add_names(str(operator), operands(result), None)
        return result

    def _name_results(self, label: str, result: Any, call: int | None = None) -> None:
        for tensor, name in self._add_names(label, operands(result) or tensors_in(result), call):
            self.named(tensor, name)

    def _add_names(self, label: str, tensors: list[Tensor], call: int | None) -> list[tuple[Tensor, Name]]:
        scope = self._scopes[-1]
        self._counts[scope, label] += 1
        named = [(tensor, (*scope, label, self._counts[scope, label], n)) for n, tensor in enumerate(tensors)]
        for tensor, name in named:
            self.names[tensor], self.tensors[name] = name, tensor
            if tensor not in self.lineage:
                self.lineage[tensor] = lineage = digest((call, name[-1]) if call else name, id)
                self.by_lineage[lineage] = tensor
        return named

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        before, self.in_call = self.in_call, True
        try:
            with disable_torch_function():
                yield
        finally:
            self.in_call = before


def digest(value: Any, identify: Callable[[Tensor], object]) -> int:
    """Hash a call's Python values, and its tensors' identities. The hash is the same on every process."""

    def describe(part: Any) -> object:
        if isinstance(part, Tensor):
            return identify(part)
        if isinstance(part, _PLAIN):
            return part
        if isinstance(part, (list, tuple, range)):
            return list(map(describe, part))
        if isinstance(part, dict):
            return describe(list(part.items()))
        if isinstance(part, slice):
            return describe((part.start, part.stop, part.step))
        if isinstance(part, np.ndarray):
            return part.shape, hashlib.blake2b(part.tobytes()).digest()
        return generator_state(part) if isinstance(part, torch.Generator) else type(part).__name__

    return int.from_bytes(hashlib.blake2b(repr(describe(value)).encode(), digest_size=8).digest())


def output_tensors(output: Any, frame: Frame) -> list[Tensor]:
    """Return the output's tensors. `predict` returns those in any object too, such as a key-value cache."""
    return tensors_in(expand(output)) if frame.training else list(_tensors_inside(output, {}))


def _tensors_inside(value: Any, seen: dict[int, Any]) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(expand(value)):
        if isinstance(leaf, Tensor):
            yield leaf
        elif id(leaf) not in seen and not callable(leaf) and isinstance(getattr(leaf, "__dict__", None), dict):
            seen[id(leaf)] = leaf
            yield from _tensors_inside(vars(leaf), seen)


def _local_variables() -> Iterator[tuple[str, list[Tensor]]]:
    """Yield the tensors in each local variable of the model's functions that are now running."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (module := frame.f_globals.get("__name__", "")).startswith("treadle.engine.step"):
            return
        if not module.startswith(("torch.", "treadle.engine.")):
            for name, value in frame.f_locals.items():
                if isinstance(value, (Tensor, list, tuple)):
                    yield f"{frame.f_code.co_qualname}.{name}", tensors_in(value)


def generator_of(operator: Any, args: Any, kwargs: Any) -> torch.Generator | None:
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return None
    return named_arguments(operator, args, kwargs).get("generator")


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})
