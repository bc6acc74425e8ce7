"""The kinds of value that the interpreter passes between nodes.

Most values are plain tensors. A `Static` value depends only on constants and shapes, so its content is available on
the CPU even while the graph is traced, which lets shape arithmetic be constant-folded. A sequence is a list of
values, and an absent input is None.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from treadle.errors import UnsupportedError
from treadle.onnx.torch_internals import as_literal, disable_dispatch_modes


@contextmanager
def outside_trace() -> Iterator[None]:
    """Suspend tracing, autocast and inference mode, to make real tensors that later passes can reuse."""
    with disable_dispatch_modes(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


class Static:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._converted: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    @classmethod
    def of(cls, content: Any, dtype: torch.dtype) -> "Static":
        with outside_trace():
            return cls(torch.tensor(content, dtype=dtype, device="cpu"))

    @cached_property
    def numbers(self) -> list[Any]:
        with outside_trace():
            return self.tensor.reshape(-1).tolist()

    def on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return the value as a cached tensor on `device`. The caller must not write to it."""
        if (device, dtype) not in self._converted:
            with outside_trace():
                self._converted[device, dtype] = _saturated(self.tensor, dtype).to(device)
        return as_literal(self._converted[device, dtype])


@dataclass(frozen=True)
class Stacked:
    """One value for each chunk of a batch that runs in chunks, stacked along a new first axis. See lifting.py."""

    tensor: Tensor


Value: TypeAlias = Tensor | Static | Stacked | list[Any] | None


def shape_and_dtype(value: Value) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and dtype as the graph sees them, so without the chunk axis of a `Stacked` value."""
    if value is None or isinstance(value, list):
        raise TypeError("a tensor is needed here")
    tensor = value if isinstance(value, Tensor) else value.tensor
    return tuple(map(int, tensor.shape[isinstance(value, Stacked) :])), tensor.dtype


def numbers_of(value: Value) -> list[Any]:
    """Return the elements as a flat list. Unless the value is `Static`, this syncs the device and cannot be traced."""
    if isinstance(value, Static):
        return value.numbers
    if isinstance(value, Tensor):
        return value.reshape(-1).tolist()
    raise UnsupportedError("a size or a condition depends on each sample's values, so the batch size cannot be lifted")


def is_static(value: Value) -> bool:
    return all(map(is_static, value)) if isinstance(value, list) else value is None or isinstance(value, Static)


def _saturated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast, clamping finite values: a mask's float32 minimum must stay finite in float16, or 0 * mask is NaN."""
    if dtype != tensor.dtype and torch.finfo(dtype).max < torch.finfo(tensor.dtype).max:
        tensor = tensor.where(tensor.isinf(), tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return tensor.to(dtype)
