"""A record of the ATen operators that a stage ran, from which its activations can be computed again.

Only an operator that is known to give the same result again goes on the tape. Every other tensor is a *constant*, which
the tape keeps: the stage's inputs, weights and buffers, and the results of
- random operators, unless `KeyedRNG` has turned them into arithmetic. So it does not matter which generator they used,
  nor that cuDNN's dropout state cannot be rewound;
- operators from outside ATen, which may run Python or communicate;
- code that runs without gradients, which includes an autograd Function's `forward`, where native kernels are called;
- anything else that fills memory unseen: NumPy, or a kernel that was given a `torch.empty`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import pytree, version
from treadle.engine.step.operators import (
    exact_copy,
    is_aten,
    is_random,
    is_uninitialised,
    is_view,
    operands,
    storage_of,
)
from treadle.errors import UnsupportedError


@dataclass(eq=False)
class _Memory:
    """A storage that an operator on the tape allocated."""

    initialised: bool
    replayable: bool = True


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor that the tape can compute."""

    memory: _Memory


class _Constant:
    """A tensor that the tape reads. It is shared with the model until something is about to write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()  # A new object, so that an assignment to the original's `.data` misses it.
        self._original: Tensor | None = None if tensor.is_inference() else tensor
        self._version: int | None = None
        if _is_exported(tensor):
            self.copy()
        else:
            _BORROWED.setdefault(tensor.untyped_storage(), WeakSet()).add(self)

    def copy(self) -> None:
        self.tensor, self._original = exact_copy(self.tensor), None

    def note_version(self) -> None:
        """Call this outside any operator, since inside one `detach` does not share the version counter."""
        if self._original is not None:
            self._original, self._version = self._original.detach(), version(self._original)

    def read(self) -> Tensor:
        if self._original is not None and self._version not in (None, version(self._original)):
            raise UnsupportedError(
                f"a stage cannot be recomputed, because the backward pass has changed a tensor of shape "
                f"{tuple(self.tensor.shape)} that the stage reads; change a copy, or use recompute=False"
            )
        return self.tensor


_BORROWED: WeakKeyDictionary[Any, WeakSet[_Constant]] = WeakKeyDictionary()
"""The constants on each storage, of all tapes: in a pipeline, later passes run before a tape is replayed."""


def copy_on_write(tensor: Tensor) -> None:
    """Give the tapes their own copy of a tensor that is about to change."""
    for constant in _BORROWED.pop(tensor.untyped_storage(), ()) if _is_plain(tensor) else ():
        constant.copy()


class _Call(NamedTuple):
    operator: Any
    structure: Any
    arguments: list[Any]
    """The leaves of (args, kwargs), with a `Value` or `_Constant` for each tensor."""
    written: list[Any]
    results: list[Value | None]


class Tape:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._values = WeakIdKeyDictionary()
        self._memories = WeakIdKeyDictionary()

    def value_of(self, tensor: Tensor) -> Value | None:
        """Return the tensor's `Value`, if replaying the tape as it stands would give its present content."""
        value = self._values.get(tensor)
        if value is None or value.memory is not self._memories.get(tensor.untyped_storage()):
            return None
        return value if self.can_replay(value, tensor) else None

    def can_replay(self, value: Value, tensor: Tensor) -> bool:
        value.memory.replayable &= not _is_exported(tensor)
        return value.memory.replayable

    def run(self, operator: Any, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
        """Run an operator, and record it if it can be replayed. `written` are the arguments that it changes."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        recorded = self._should_record(operator, args, kwargs, inputs, written)
        if recorded:
            if not (is_view(operator) or is_uninitialised(operator)):
                self._note_access(inputs, written)
            known = {id(tensor): self.value_of(tensor) or _Constant(tensor) for tensor in inputs}
        for tensor in written:
            copy_on_write(tensor)
            memory = self._memories.get(storage_of(tensor))
            if memory and not (recorded and isinstance(known[id(tensor)], Value)):
                memory.replayable = False
        result = operator(*args, **kwargs)
        if recorded:
            arguments = [known[id(leaf)] if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            results = [self._add(tensor, inputs, known, operator) for tensor in operands(result)]
            self._calls.append(_Call(operator, structure, arguments, [known[id(x)] for x in written], results))
        return result

    def finish(self, wanted: Collection[Value]) -> None:
        """End the recording, and drop the calls that `wanted` does not depend on, along with their constants."""
        needed, calls = {value.memory for value in wanted}, []
        for call in reversed(self._calls):
            if not needed.isdisjoint(_memories_of([*call.written, *call.results])):
                needed |= _memories_of(call.arguments)
                calls.append(call)
        self._calls = calls[::-1]
        for constant in (each for call in calls for each in call.arguments if isinstance(each, _Constant)):
            constant.note_version()

    def replay(self) -> Iterator[tuple[Value, Tensor]]:
        """Run the calls again, and yield each tensor after the last call that uses its memory."""
        last_use = {memory: call for call in self._calls for memory in _memories_of([*call.arguments, *call.results])}
        live: dict[_Memory, dict[Value, Tensor]] = defaultdict(dict)

        def resolve(call: _Call, argument: Any) -> Any:
            if isinstance(argument, _Constant):
                return exact_copy(argument.read()) if argument in call.written else argument.read()
            return live[argument.memory][argument] if isinstance(argument, Value) else argument

        def run(call: _Call) -> None:
            args, kwargs = call.structure.unflatten(resolve(call, argument) for argument in call.arguments)
            for value, tensor in zip(call.results, operands(call.operator(*args, **kwargs)), strict=True):
                if value:
                    live[value.memory][value] = tensor

        for call in self._calls:
            run(call)
            for memory in _memories_of([*call.arguments, *call.results]):
                if last_use[memory] is call:
                    yield from live.pop(memory).items()

    def _should_record(
        self, operator: Any, args: Any, kwargs: Any, inputs: Sequence[Tensor], written: Sequence[Tensor]
    ) -> bool:
        if not (is_aten(operator) and all(map(_is_plain, inputs))):
            return False
        if is_view(operator):
            return all(map(self.value_of, inputs))  # A view of a constant is a constant.
        if written and written[0] is args[0] and not self.value_of(args[0]):
            return False  # So is a constant that has been changed in place.
        return torch.is_grad_enabled() and not is_random(operator, args, kwargs)

    def _note_access(self, inputs: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Stop replaying memory that is read before any operator has written it, since something else must have."""
        for tensors, writing in ((written, True), (inputs, False)):
            for memory in filter(None, (self._memories.get(tensor.untyped_storage()) for tensor in tensors)):
                memory.initialised |= writing
                memory.replayable &= memory.initialised

    def _add(self, tensor: Tensor, inputs: Sequence[Tensor], known: dict[int, Any], operator: Any) -> Value | None:
        if id(tensor) in known or not _is_plain(tensor):
            return value if isinstance(value := known.get(id(tensor)), Value) else None
        storage = tensor.untyped_storage()
        base = next((known[id(x)] for x in inputs if x.untyped_storage() is storage), None)
        if isinstance(base, _Constant):
            return None
        if base is None:
            self._memories[storage] = _Memory(initialised=not is_uninitialised(operator))
        self._values[tensor] = value = Value(self._memories[storage])
        return value


def _memories_of(items: Sequence[Any]) -> set[_Memory]:
    return {item.memory for item in items if isinstance(item, Value)}


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_exported(tensor: Tensor) -> bool:
    """Return whether NumPy may write to a tensor. torch makes the storage fixed in size when it shares it."""
    return not tensor.untyped_storage().resizable()
