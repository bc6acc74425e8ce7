"""Tiny matrix products as loops, which Inductor joins with their neighbours. Calling BLAS takes longer than they do."""

from typing import Any

import torch
from torch import Tensor

_MOST_TERMS = 1 << 15


def product(left: Tensor, right: Tensor) -> Any:
    usual = left.is_cpu and left.dtype == right.dtype == torch.float32 and left.layout == right.layout == torch.strided
    fitting = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]  # Broadcasting would hide the error.
    if not (usual and fitting and 0 < left.numel() * right.shape[1] <= _MOST_TERMS):
        return NotImplemented
    return (left[:, :, None] * right).sum(1)


def product_with_bias(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if beta != 1 or alpha != 1 or (result := product(left, right)) is NotImplemented:
        return NotImplemented
    return result + bias.expand_as(result) if bias.dtype == result.dtype else NotImplemented
