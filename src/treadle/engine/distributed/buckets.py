"""Groups tensors into buckets, and packs each bucket into one flat buffer, so that it travels as one message."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

BUCKET_BYTES = 25 << 20
_ALIGNMENT = 64
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class TensorSpec:
    """The metadata needed to unpack a tensor. `strides` keep the original's axis order in memory, but without gaps."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device_type: str  # No index, since each process has its own GPU.
    sparse: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        strides = () if tensor.is_sparse else _dense_strides(tuple(tensor.shape), tensor.stride())
        return cls(tuple(tensor.shape), strides, tensor.dtype, tensor.device.type, tensor.is_sparse)

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype, device_type: str) -> "TensorSpec":
        return cls(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype, device_type)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def make_buckets(specs: Mapping[_Key, TensorSpec]) -> list[list[_Key]]:
    """Group the keys into buckets of one dtype and device, and of about `BUCKET_BYTES`."""
    buckets: dict[object, list[_Key]] = {}
    total_bytes: dict[object, int] = {}
    for key, spec in specs.items():
        kind = spec.dtype, spec.device_type
        buckets.setdefault((kind, total_bytes.get(kind, 0) // BUCKET_BYTES), []).append(key)
        total_bytes[kind] = total_bytes.get(kind, 0) + spec.nbytes
    return list(buckets.values())


class FlatBuffer:
    """Packs tensors with these specs into one uint8 buffer on `device`, by default that of the first spec."""

    def __init__(self, specs: Sequence[TensorSpec], device: torch.device | None = None) -> None:
        self.specs = specs
        self._device = device or specs[0].device_type
        self._offsets = [0, *itertools.accumulate(-(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT for spec in specs)]
        self.nbytes = max(self._offsets[-1], _ALIGNMENT)

    def pack(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Return a new buffer that holds the tensors, with zeros for each None."""
        # Alignment gaps are zeroed too, so that no uninitialised memory is sent.
        full = self.nbytes == sum(spec.nbytes for spec, x in zip(self.specs, tensors, strict=True) if x is not None)
        flat = (torch.empty if full else torch.zeros)(self.nbytes, dtype=torch.uint8, device=self._device)
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            if tensor is not None:
                view.copy_(tensor.detach())
        return flat

    def views(self, flat: Tensor) -> list[Tensor]:
        typed = {dtype: flat.view(dtype) for dtype in {spec.dtype for spec in self.specs}}
        return [
            typed[spec.dtype].as_strided(spec.shape, spec.strides, offset // spec.dtype.itemsize)
            for spec, offset in zip(self.specs, self._offsets, strict=False)
        ]


@functools.lru_cache(4096)
def _dense_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    dense, size = [0] * len(shape), 1
    # Sort the axes innermost first. A size-1 axis wins a tie in stride, and broadcast (stride 0) axes come last.
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis] or math.inf, shape[axis] > 1, -axis)):
        dense[axis], size = size, size * max(shape[axis], 1)
    return tuple(dense)
