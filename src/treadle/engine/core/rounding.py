"""Updates of 16-bit weights are computed in float32, and rounded once."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from treadle.engine.core.rng import KeyedRNG

HALF_DTYPES = (torch.float16, torch.bfloat16)


@contextmanager
def upcast_to_float32(weights: Iterable[Tensor], rngs: Iterable[KeyedRNG | None] = ()) -> Iterator[None]:
    """Upcast any 16-bit `weights` to float32 for the block, then round the new values into the original storage.

    A weight with an entry in `rngs` is rounded stochastically, and any other to the nearest value.
    """
    half_weights = [(w, w.data, rng) for w, rng in itertools.zip_longest(weights, rngs) if w.dtype in HALF_DTYPES]
    for weight, original, _ in half_weights:
        weight.data = original.float()
    try:
        yield
    finally:
        for weight, original, rng in half_weights:
            value = weight.data
            if rng is not None:
                value = round_stochastically(value, original.dtype, rng.uniform(original.shape, original.device))
            weight.data = original.copy_(value)


def round_stochastically(values: Tensor, dtype: torch.dtype, uniform: Tensor) -> Tensor:
    """Round each value up or down to `dtype` at random, so that the expected result equals the value."""
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, math.inf).copysign(error.sign().to(dtype)))
    # For an infinite neighbour the probability is zero or NaN, so the nearest value is chosen.
    return torch.where(uniform < error / (other.float() - nearest), other, nearest)
