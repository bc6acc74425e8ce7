"""Tensors that stand for the results of operators which another process runs. They have a shape and no content."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import pytree
from treadle.engine.step import disable_dispatch_modes, operands, storage_of

_MAX_OUTLINES = 50_000


@dataclass(frozen=True)
class Outline:
    """A tensor's metadata."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """None for a sparse tensor."""
    dtype: torch.dtype
    on_cpu: bool
    argument: int | None = None
    """If the operator returns one of its own tensor arguments, the index of that one."""

    @classmethod
    def of(cls, tensor: Tensor, inputs: Sequence[Tensor] = ()) -> "Outline":
        strides = tuple(tensor.stride()) if tensor.layout == torch.strided else None
        argument = next((index for index, x in enumerate(inputs) if x is tensor), None)
        return cls(tuple(tensor.shape), strides, tensor.dtype, tensor.is_cpu, argument)


def outline(result: Any, inputs: Sequence[Tensor]) -> Any:
    """Return an operator's result with an `Outline` for each tensor."""
    return pytree.tree_map_only(Tensor, lambda tensor: Outline.of(tensor, inputs), result)


class KnownResults:
    """The outline of each operator's result, by its arguments' outlines. Most come from a trial pass, so are exact."""

    def __init__(self) -> None:
        self._outlines: dict[object, Any] = {}

    def learn(self, operator: Any, args: Any, kwargs: Any, result: Any, inputs: Sequence[Tensor]) -> None:
        self._outlines[_key((operator, args, kwargs))] = outline(result, inputs)

    def predict(self, operator: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
        if (key := _key((operator, args, kwargs))) not in self._outlines:
            if len(self._outlines) > _MAX_OUTLINES:
                del self._outlines[next(reversed(self._outlines))]
            try:
                self._outlines[key] = run_on_dummies(operator, args, kwargs, torch.device("meta"))
            except RuntimeError:  # It has no meta kernel.
                self._outlines[key] = run_on_dummies(operator, args, kwargs, device)
        return self._outlines[key]


def run_on_dummies(operator: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
    """Return the outline of an operator's result on tensors of these shapes, filled with ones, or zeros for indices."""

    def dummy(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return device if isinstance(x, torch.device) else x
        memory = torch.full([_span(x.shape, x.stride())], x.is_floating_point(), dtype=x.dtype, device=device)
        return memory.as_strided(x.shape, x.stride())

    with disable_dispatch_modes():
        args, kwargs = pytree.tree_map(dummy, (args, kwargs))
        return outline(operator(*args, **kwargs), operands(args, kwargs))


class Placeholders:
    """Makes placeholders, and remembers which memory is not valid on this process, since the model may keep a tensor.

    All placeholders of a dtype share one storage, so they cost little memory. It holds NaN, or zero for integers.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.written_by = defaultdict[int, WeakIdKeyDictionary](WeakIdKeyDictionary)
        """For the runs of each local stage group, the group whose code last wrote to each valid storage."""
        self._invalid = WeakIdKeyDictionary()
        self._shared: dict[object, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._invalid

    def invalidate(self, tensor: Tensor) -> None:
        self._invalid[storage_of(tensor)] = True

    def make(self, outlined: Any, inputs: Sequence[Tensor], *, tracing: bool) -> Any:
        """Return a result with a placeholder for each `Outline`."""

        def make_one(like: Outline) -> Tensor:
            if like.argument is not None:
                tensor = inputs[like.argument]
                return tensor if tensor.shape == like.shape else tensor.resize_(like.shape)  # As `out=` does.
            device = torch.device("cpu") if like.on_cpu else self.device
            if like.strides is None:
                tensor = torch.empty(like.shape, dtype=like.dtype, device=device, layout=torch.sparse_coo)
            elif tracing:
                tensor = torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=device)
            else:
                with disable_dispatch_modes():
                    memory = self._memory(_span(like.shape, like.strides), like.dtype, device)
                    tensor = memory.new_empty(0).set_(memory.untyped_storage(), 0, like.shape, like.strides)
            self.invalidate(tensor)
            return tensor

        return (
            make_one(outlined) if isinstance(outlined, Outline) else pytree.tree_map_only(Outline, make_one, outlined)
        )

    def _memory(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        memory = self._shared.get((dtype, device))
        if memory is None or len(memory) < size:
            value = math.nan if dtype.is_floating_point or dtype.is_complex else 0
            memory = self._shared[dtype, device] = torch.full([size], value, dtype=dtype, device=device)
        return memory


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return max(1, 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))


def _key(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.layout == torch.strided and value.stride(), value.dtype, value.is_cpu
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    if isinstance(value, dict):
        return _key(list(value.items()))
    # A float decides no shape, and may be new in every pass.
    return type(value) if isinstance(value, (float, torch.Generator)) else (type(value), value)
