"""Several tensors as one message."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 64


@dataclass(frozen=True)
class TensorSpec:
    """What it takes to receive a tensor. The strides leave no gaps, and keep its order in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str
    """Only the kind, since each process has its own GPU."""
    sparse: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        shape, device = tuple(tensor.shape), tensor.device.type
        if tensor.is_sparse:
            return cls(shape, (), tensor.dtype, device, sparse=True)
        return cls(shape, _dense(shape, tensor.stride()), tensor.dtype, device)

    @classmethod
    def like(cls, shape: Sequence[int], dtype: torch.dtype, device: str) -> "TensorSpec":
        """Return the form of a contiguous tensor."""
        return cls(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype, device)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FlatBuffer:
    """Lays tensors of these forms out in one buffer of bytes, on the device of the first."""

    def __init__(self, specs: Sequence[TensorSpec], device: torch.device | None = None) -> None:
        self.specs = specs
        self._device = device or specs[0].device
        self._starts = [0, *itertools.accumulate(-(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT for spec in specs)]
        self.nbytes = max(self._starts[-1], _ALIGNMENT)

    def pack(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """None stands for zeros."""
        # Otherwise the gaps would send out whatever the memory held before.
        full = self.nbytes == sum(spec.nbytes for spec, x in zip(self.specs, tensors, strict=True) if x is not None)
        flat = (torch.empty if full else torch.zeros)(self.nbytes, dtype=torch.uint8, device=self._device)
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            if tensor is not None:
                view.copy_(tensor.detach())
        return flat

    def views(self, flat: Tensor) -> list[Tensor]:
        typed = {dtype: flat.view(dtype) for dtype in {spec.dtype for spec in self.specs}}
        return [
            typed[spec.dtype].as_strided(spec.shape, spec.strides, start // spec.dtype.itemsize)
            for spec, start in zip(self.specs, self._starts, strict=False)
        ]


@functools.lru_cache(4096)
def _dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    dense, size = [0] * len(shape), 1
    # An axis of one element shares its stride with the next one out, and a broadcast axis has none.
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis] or math.inf, shape[axis] > 1, -axis)):
        dense[axis], size = size, size * max(shape[axis], 1)
    return tuple(dense)
