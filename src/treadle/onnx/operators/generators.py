"""Operators that generate tensors: constants, ranges and random numbers.

Random numbers come from the plan's seed or torch's generator, as in a torch module. A node's `seed` has no effect.
"""

import math

import torch
from torch import Tensor

from treadle.onnx.registry import operator


@operator("ConstantOfShape", differentiable=False)
def constant_of_shape(shape: list[int], *, value: Tensor | None = None, device: torch.device) -> Tensor:
    return (torch.zeros((), device=device) if value is None else value.reshape(())).expand(shape).contiguous()


@operator("Range", differentiable=False)
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """Each element is computed independently in 64 bits, so `stash_type` can be ignored."""
    first, last, step = (x.item() for x in (start, limit, delta))
    floating = start.is_floating_point()
    count = math.ceil((last - first) / step) if floating else -((first - last) // step)
    indices = torch.arange(max(count, 0), dtype=torch.float64 if floating else torch.int64)
    return (first + indices * step).to(start.dtype).to(start.device)  # MPS has no float64.


@operator("EyeLike", differentiable=False)
def eye_like(x: Tensor, *, k: int, dtype: torch.dtype | None = None) -> Tensor:
    rows, columns = (torch.arange(n, device=x.device) for n in x.shape)
    return (rows[:, None] + k == columns).to(dtype or x.dtype)


@operator("RandomNormal", differentiable=False, random=True)
def normal(
    *, shape: list[int], mean: float, scale: float, dtype: torch.dtype, seed: float = 0, device: torch.device
) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device) * scale + mean


@operator("RandomNormalLike", differentiable=False, random=True)
def normal_like(x: Tensor, *, mean: float, scale: float, dtype: torch.dtype | None = None, seed: float = 0) -> Tensor:
    return normal(shape=list(x.shape), mean=mean, scale=scale, dtype=dtype or x.dtype, device=x.device)


@operator("RandomUniform", differentiable=False, random=True)
def uniform(
    *, shape: list[int], low: float, high: float, dtype: torch.dtype, seed: float = 0, device: torch.device
) -> Tensor:
    return torch.rand(shape, dtype=dtype, device=device) * (high - low) + low


@operator("RandomUniformLike", differentiable=False, random=True)
def uniform_like(x: Tensor, *, low: float, high: float, dtype: torch.dtype | None = None, seed: float = 0) -> Tensor:
    return uniform(shape=list(x.shape), low=low, high=high, dtype=dtype or x.dtype, device=x.device)


@operator("Bernoulli", differentiable=False, random=True)
def bernoulli(chance: Tensor, *, dtype: torch.dtype | None = None, seed: float = 0) -> Tensor:
    return (torch.rand(chance.shape, device=chance.device) < chance).to(dtype or chance.dtype)


@operator("Multinomial", differentiable=False, random=True)
def multinomial(logits: Tensor, *, sample_size: int, dtype: torch.dtype, seed: float = 0) -> Tensor:
    """Sample with the Gumbel-max trick, which needs only `torch.rand` and so can be compiled."""
    noise = torch.rand(len(logits), sample_size, logits.shape[1], device=logits.device)
    return (logits[:, None] - (-noise.log()).log()).argmax(-1).to(dtype)
