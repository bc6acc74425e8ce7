"""Normalization. torch's kernels accumulate in at least float32, which is the default `stash_type`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.engine.distributed import batch_norm_with_moments
from treadle.onnx.registry import operator


def _to_stash_type(x: Tensor, stash_type: torch.dtype | None) -> Tensor:
    return x.double() if stash_type == torch.float64 else x


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
    training: bool | None,
    outputs: int,
) -> tuple[Tensor, ...]:
    """Return the result, the new running mean and variance, and the mean and variance used to normalize.

    Before opset 14, more than one output means training mode. Opset 6's `is_test` is ignored, because most
    exporters left it at its default.
    """
    if not x.numel():
        return x, *(vector.detach() for vector in (mean, variance, mean, variance))
    rows = x if spatial and x.ndim > 1 else x.reshape(len(x), -1)
    dtype = torch.promote_types(x.dtype, torch.float32)
    scale, shift, *old = (vector.reshape(-1).to(dtype) for vector in (scale, shift, mean.detach(), variance.detach()))
    if (training_mode or outputs > 1) if training is None else training:
        result, (*used, _) = batch_norm_with_moments(rows, scale, shift, epsilon)
        new = [before.lerp(now, 1 - momentum) for before, now in zip(old, used, strict=True)]
    else:
        result, used, new = torch.batch_norm(rows, scale, shift, old[0], old[1], False, 0, epsilon, True), old, old
    return result.reshape(x.shape), *(vector.reshape(mean.shape).to(mean.dtype) for vector in (*new, *used))


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float) -> Tensor:
    return group_norm(x, scale, shift, num_groups=x.shape[1], epsilon=epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, shift: Tensor, *, num_groups: int, epsilon: float, stash_type: torch.dtype | None = None
) -> Tensor:
    """`scale` and `shift` have one value per group in opset 18, and one per channel since opset 21."""
    stashed = _to_stash_type(x, stash_type)
    dtype = torch.promote_types(stashed.dtype, scale.dtype)
    scale, shift = (v[:, None].expand(-1, x.shape[1] // len(v)).reshape(-1).to(dtype) for v in (scale, shift))
    return torch.group_norm(stashed, num_groups, scale, shift, epsilon).to(x.dtype)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: torch.dtype,
    outputs: int,
) -> tuple[Tensor, ...]:
    shape, stashed = x.shape[axis:], _to_stash_type(x, stash_type)
    if outputs == 1 and stashed is x and scale.shape == shape and (shift is None or shift.shape == shape):
        return (F.layer_norm(x, shape, scale, shift, epsilon),)
    stashed = stashed.to(torch.promote_types(stashed.dtype, torch.float32))
    variance, mean = torch.var_mean(stashed, list(range(x.ndim))[axis:], correction=0, keepdim=True)
    inverse = (variance + epsilon).rsqrt()
    result = ((stashed - mean) * inverse) * scale
    return (result if shift is None else result + shift).to(x.dtype), mean.to(stash_type), inverse.to(stash_type)


@operator("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: torch.dtype) -> Tensor:
    """ONNX gives the result the dtype of `scale`, but under autocast the activations must stay 16-bit."""
    dtype = x.dtype if torch.is_autocast_enabled(x.device.type) else scale.dtype
    return F.rms_norm(_to_stash_type(x, stash_type), x.shape[axis:], eps=epsilon).to(dtype) * scale.to(dtype)


@operator("LpNormalization")
def unit_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / norm.masked_fill(norm == 0, 1)


@operator("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """LRN. `F.local_response_norm` differs for an even `size`: its window extends one channel lower, not higher."""
    upcast = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = F.pad(upcast.square().unsqueeze(-1).flatten(2).unsqueeze(1), (0, 0, (size - 1) // 2, size // 2))
    return (upcast / (bias + alpha * F.avg_pool2d(squares, (size, 1), 1).reshape(x.shape)) ** beta).to(x.dtype)
