"""Batch norm for the front ends, also over a norm group that spans processes."""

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

_SYNC_MODE: ContextVar["SyncBatchNormMode | None"] = ContextVar("spanning", default=None)


def batch_norm_with_moments(x: Tensor, scale: Tensor, shift: Tensor, epsilon: float) -> tuple[Tensor, Moments]:
    """Normalise over every axis but the second with torch's own kernel, and return the batch's moments."""
    if sync_mode := active_sync_mode():
        return sync_mode.batch_norm(x, scale, shift, epsilon)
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


@dataclass(frozen=True)
class SyncGroup:
    """The processes that share a norm group, and the samples that come before this one's if none is missing."""

    group: Group
    before: int


def active_sync_mode() -> "SyncBatchNormMode | None":
    return _SYNC_MODE.get()


class SyncBatchNormMode(TorchFunctionMode):
    """Makes the batch norms of one pass take their moments over a span, forward and backward."""

    def __init__(self, sync_group: SyncGroup) -> None:
        super().__init__()
        self._group = sync_group.group
        self._last: Tensor | None = None

    def run(self, function: Any, *arguments: Any) -> Any:
        token = _SYNC_MODE.set(self)
        try:
            with self:
                return function(*arguments)
        finally:
            _SYNC_MODE.reset(token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return self._functional(*args, **kwargs or {})
        if func is torch.batch_norm and not kwargs:
            x, weight, bias, mean, variance, *settings, _ = args
            return self._functional(x, mean, variance, weight, bias, *settings)
        return func(*args, **kwargs or {})

    def batch_norm(self, x: Tensor, scale: Any, shift: Any, epsilon: float) -> tuple[Tensor, Moments]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        mean, variance, count = self.moments(wide, [0, *range(2, x.ndim)])
        gain = (variance + epsilon).rsqrt() * (1 if scale is None else scale)
        offset = (0 if shift is None else shift) - mean * gain
        channels = (-1, *[1] * (x.ndim - 2))
        normalised = wide * gain.view(channels) + offset.view(channels)
        return normalised.to(x.dtype), Moments(mean.detach(), variance.detach(), count)

    def moments(self, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the biased variance, and the number of values behind each."""
        variance, mean = torch.var_mean(x, list(axes), correction=0)
        own = torch.stack([mean, variance, torch.full_like(mean, x.numel() // mean.numel())])
        rank, size = self._group.rank, self._group.size
        means, variances, counts = _Summed.apply(F.pad(own[None], (0, 0, 0, 0, rank, size - rank - 1)), self).unbind(1)
        shares = (counts / counts.sum(0)).detach()
        mean = (shares * means).sum(0)
        return mean, (shares * (variances + (means - mean) ** 2)).sum(0), counts[:, 0].sum().detach()

    def summed(self, tensor: Tensor) -> Tensor:
        """Each sum waits for the one before, so that a compiled process and a plain one make them in one order."""
        self._last = self._group.traceable_all_reduce(tensor, self._last)
        return self._last.clone()

    def _functional(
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


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, sync_mode: SyncBatchNormMode) -> Tensor:
        context.sync_mode = sync_mode
        return sync_mode.summed(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.sync_mode.summed(gradient), None
