"""Training-mode batch norm for the front ends, synchronised across processes when a norm group spans several."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.engine.core import Moments
from treadle.engine.distributed.collectives import Group

_SYNC_MODE: ContextVar["SyncBatchNormMode | None"] = ContextVar("sync_mode", default=None)


def batch_norm_with_moments(x: Tensor, scale: Tensor, shift: Tensor, epsilon: float) -> tuple[Tensor, Moments]:
    """Batch-normalise `x`, whose channels are on axis 1. Also return the batch's mean and biased variance."""
    if sync_mode := active_sync_mode():
        return sync_mode.batch_norm(x, scale, shift, epsilon)
    count = x.numel() // x.shape[1]
    if count == 1:
        # torch.batch_norm's unbiased variance would be 0/0.
        flat = x.reshape(-1).to(scale.dtype)
        normalised = ((flat - flat) * scale + shift).reshape(x.shape).to(x.dtype)
        return normalised, Moments(flat.detach(), torch.zeros_like(scale), count)
    # With momentum 1, these running statistics become the batch's mean and variance, in the weights' dtype.
    mean, unbiased = torch.zeros_like(scale), torch.zeros_like(scale)
    normalised = torch.batch_norm(x, scale, shift, mean, unbiased, True, 1.0, epsilon, True)
    return normalised, Moments(mean, unbiased * ((count - 1) / count), count)


@dataclass(frozen=True)
class SyncGroup:
    """The processes over which one norm group is spread, and which therefore synchronise their batch norms."""

    group: Group
    sample_offset: int  # The index in the norm group of this process's first sample, assuming full micro-batches.


def active_sync_mode() -> "SyncBatchNormMode | None":
    return _SYNC_MODE.get()


class SyncBatchNormMode(TorchFunctionMode):
    """Makes every batch norm in one pass take its statistics over a `SyncGroup`, as nn.SyncBatchNorm does."""

    def __init__(self, sync_group: SyncGroup) -> None:
        super().__init__()
        self._group = sync_group.group
        self._last_sum: Tensor | None = None

    def run(self, function: Any, *arguments: Any) -> Any:
        token = _SYNC_MODE.set(self)
        try:
            with self:
                return function(*arguments)
        finally:
            _SYNC_MODE.reset(token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return self._functional_batch_norm(*args, **kwargs or {})
        if func is torch.batch_norm and not kwargs:
            x, weight, bias, mean, variance, *settings, _ = args
            return self._functional_batch_norm(x, mean, variance, weight, bias, *settings)
        return func(*args, **kwargs or {})

    def batch_norm(self, x: Tensor, scale: Any, shift: Any, epsilon: float) -> tuple[Tensor, Moments]:
        upcast = x.to(torch.promote_types(x.dtype, torch.float32))
        mean, variance, count = self.moments(upcast, [0, *range(2, x.ndim)])
        multiplier = (variance + epsilon).rsqrt() * (1 if scale is None else scale)
        offset = (0 if shift is None else shift) - mean * multiplier
        channels = (-1, *[1] * (x.ndim - 2))
        normalised = upcast * multiplier.view(channels) + offset.view(channels)
        return normalised.to(x.dtype), Moments(mean.detach(), variance.detach(), count)

    def moments(self, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the biased variance and the number of values per channel, over all processes."""
        variance, mean = torch.var_mean(x, list(axes), correction=0)
        local = torch.stack([mean, variance, torch.full_like(mean, x.numel() // mean.numel())])
        rank, size = self._group.rank, self._group.size
        padded = F.pad(local[None], (0, 0, 0, 0, rank, size - rank - 1))  # Zeros for other ranks, so a sum gathers.
        means, variances, counts = _AllReduce.apply(padded, self).unbind(1)
        fractions = (counts / counts.sum(0)).detach()
        mean = (fractions * means).sum(0)
        return mean, (fractions * (variances + (means - mean) ** 2)).sum(0), counts[:, 0].sum().detach()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the group. Each call depends on the last, so compiling cannot reorder one rank's collectives."""
        self._last_sum = self._group.traceable_all_reduce(tensor, self._last_sum)
        return self._last_sum.clone()

    def _functional_batch_norm(
        self,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
        normalised, (mean, variance, count) = self.batch_norm(input, weight, bias, eps)
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        return normalised


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sync_mode: SyncBatchNormMode) -> Tensor:
        ctx.sync_mode = sync_mode
        return sync_mode.all_reduce(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.sync_mode.all_reduce(gradient), None
