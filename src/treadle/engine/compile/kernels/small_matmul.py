"""Decomposes tiny `mm` and `addmm` into a multiply and a sum, which Inductor fuses, to avoid a BLAS call's overhead."""

from typing import Any

import torch
from torch import Tensor

_MAX_MULTIPLIES = 1 << 15


def mm(left: Tensor, right: Tensor) -> Any:
    dense = left.is_cpu and left.dtype == right.dtype == torch.float32 and left.layout == right.layout == torch.strided
    shapes_match = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]  # Broadcasting can hide a mismatch.
    if not (dense and shapes_match and 0 < left.numel() * right.shape[1] <= _MAX_MULTIPLIES):
        return NotImplemented
    return (left[:, :, None] * right).sum(1)


def addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if beta != 1 or alpha != 1 or (result := mm(left, right)) is NotImplemented:
        return NotImplemented
    return result + bias.expand_as(result) if bias.dtype == result.dtype else NotImplemented
