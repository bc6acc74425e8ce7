"""The private parts of `torch.nn.Module` that `engine.nn` uses, mostly to swap a module's tensors for one pass."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["BatchNorm"]

RNN_CACHES = {"_flat_weights", "_flat_weight_refs"}
"""Attributes that an `nn.RNNBase` rewrites whenever its weights are swapped."""


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer with `convert(tensor)`, through the mechanism of `module.to`."""
    module._apply(convert)
