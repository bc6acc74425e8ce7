"""Batch norm for the front ends."""

import torch
from torch import Tensor

from treadle.engine.frame import Moments


def batch_norm(x: Tensor, scale: Tensor, shift: Tensor, epsilon: float) -> tuple[Tensor, Moments]:
    """Normalise over every axis but the second with torch's own kernel, and return the batch's moments."""
    values = x.numel() // x.shape[1]
    if values == 1:
        # The kernel's unbiased variance is 0/0 here.
        flat = x.reshape(-1).to(scale.dtype)
        normalised = ((flat - flat) * scale + shift).reshape(x.shape).to(x.dtype)
        return normalised, Moments(flat.detach(), torch.zeros_like(scale), values)
    # With a momentum of 1 the kernel leaves the batch's own moments in these, at the weights' precision.
    mean, unbiased = torch.zeros_like(scale), torch.zeros_like(scale)
    normalised = torch.batch_norm(x, scale, shift, mean, unbiased, True, 1.0, epsilon, True)
    return normalised, Moments(mean, unbiased * ((values - 1) / values), values)
