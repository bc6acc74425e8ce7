"""Updates of 16-bit weights are worked out in float32, and rounded once."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from treadle.engine.core.rng import KeyedRNG

HALF_DTYPES = (torch.float16, torch.bfloat16)


@contextmanager
def upcast_to_float32(weights: Iterable[Tensor], sources: Iterable[KeyedRNG | None] = ()) -> Iterator[None]:
    """Make the 16-bit ones among `weights` float32 for the block, then round them back into their own memory.

    With a weight's own draws among `sources` the rounding is stochastic, and otherwise to the nearest value.
    """
    narrow = [(w, w.data, rng) for w, rng in itertools.zip_longest(weights, sources) if w.dtype in HALF_DTYPES]
    for weight, own, _ in narrow:
        weight.data = own.float()
    try:
        yield
    finally:
        for weight, own, rng in narrow:
            wide = weight.data
            if rng is not None:
                wide = round_stochastically(wide, own.dtype, rng.uniform(own.shape, own.device))
            weight.data = own.copy_(wide)


def round_stochastically(values: Tensor, dtype: torch.dtype, uniform: Tensor) -> Tensor:
    """Pick one of each value's two neighbours in `dtype`, with odds that make the mean exact."""
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, math.inf).copysign(error.sign().to(dtype)))
    # For an infinite neighbour the odds are zero or NaN, so the nearest stays.
    return torch.where(uniform < error / (other.float() - nearest), other, nearest)
