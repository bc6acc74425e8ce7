"""What flows along a graph's edges.

Most values are plain tensors. A `Known` one depends on constants and shapes alone, so the host has its
content even while the graph is being traced. That is how shape arithmetic is folded away. A sequence is
a list of values, and an absent input is None.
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
def on_host() -> Iterator[None]:
    """Step outside any trace, autocast or inference mode, to make real tensors that later passes can reuse."""
    with disable_dispatch_modes(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


class Known:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._converted: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    @classmethod
    def of(cls, content: Any, dtype: torch.dtype) -> "Known":
        with on_host():
            return cls(torch.tensor(content, dtype=dtype, device="cpu"))

    @cached_property
    def numbers(self) -> list[Any]:
        with on_host():
            return self.tensor.reshape(-1).tolist()

    def on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return the value as an operand. The caller must not write to it."""
        if (device, dtype) not in self._converted:
            with on_host():
                self._converted[device, dtype] = _saturated(self.tensor, dtype).to(device)
        return as_literal(self._converted[device, dtype])


@dataclass(frozen=True)
class Stacked:
    """The values of several runs of a graph whose batch size is fixed, along a new first axis. See lifting.py."""

    tensor: Tensor


Value: TypeAlias = Tensor | Known | Stacked | list[Any] | None


def form_of(value: Value) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and type that the graph sees."""
    if value is None or isinstance(value, list):
        raise TypeError("a tensor is needed here")
    tensor = value if isinstance(value, Tensor) else value.tensor
    return tuple(map(int, tensor.shape[isinstance(value, Stacked) :])), tensor.dtype


def numbers_of(value: Value) -> list[Any]:
    """Return the elements, flat. Unless the value is known, that waits for the device, and cannot be traced."""
    if isinstance(value, Known):
        return value.numbers
    if isinstance(value, Tensor):
        return value.reshape(-1).tolist()
    raise UnsupportedError("it takes a size or a condition from each sample's values")


def is_known(value: Value) -> bool:
    return all(map(is_known, value)) if isinstance(value, list) else value is None or isinstance(value, Known)


def _saturated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask's lowest float32 must stay finite in float16, since it is multiplied by zeros."""
    if dtype != tensor.dtype and torch.finfo(dtype).max < torch.finfo(tensor.dtype).max:
        tensor = tensor.where(tensor.isinf(), tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return tensor.to(dtype)
