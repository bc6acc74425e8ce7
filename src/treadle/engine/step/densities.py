"""Finds each loss's count per sample over a whole batch, for `WholeBatchMeans`.

A micro-batch's backward pass needs those densities before the later micro-batches have run. Usually every micro-batch
has the same, and uses its own. Once they have differed, they are predicted, by repeating on each micro-batch the few
operations that led from the data to the count. The passes report the true counts, and are run again if those show that
a wrong density was used. So a prediction decides only the speed.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import (
    IN_REENTRANT_CHECKPOINT,
    KeyedRNG,
    MicroBatch,
    Recipe,
    Tensors,
    expand,
    make_key,
    tensors_in,
)
from treadle.engine.distributed import Group
from treadle.errors import UnsupportedError

log = logging.getLogger("treadle")

_MIN_SLOTS = 32
_MANTISSA_BITS = 40


class Count(NamedTuple):
    """What one pass reports about one mean."""

    site: str
    value: float
    own_density: float
    used_density: float


class Densities:
    def __init__(self) -> None:
        self.uneven: bool | None = None
        """Whether micro-batches have ever differed in a density. None before the first batch."""
        self._slots: dict[str, int] = {}
        self._recipes: dict[str, Recipe | None] = {}
        self._unknown: Tensor | None = None
        self._read_ahead: tuple[Sequence[MicroBatch], Tensors, set[str]] | None = None

    def lookup(self, site: str, recipe: Recipe | None, densities: Tensor) -> Tensor:
        slot = self._slots.setdefault(site, len(self._slots))
        self._recipes[site] = recipe
        if slot >= len(densities):
            return densities.new_full((), math.nan)
        # Predict a new site at once, which saves the first update a second run. A trace has no values to do that with.
        if self._read_ahead and recipe and type(densities) is Tensor and site not in self._read_ahead[2]:
            batches, state, predicted = self._read_ahead
            if not math.isnan(count := _replay(recipe, batches, state)):
                densities[slot] = _rounded(count / sum(batch.samples for batch in batches))
            predicted.add(site)
        return densities[slot]

    def unknown(self, device: torch.device) -> Tensor:
        """Return densities with which each micro-batch uses its own counts."""
        if self._unknown is None or len(self._unknown) < len(self._slots):
            self._unknown = self.as_tensor({}, device)
        return self._unknown

    def predict(self, batches: Sequence[MicroBatch], state: Tensors, replicas: Group, device: torch.device) -> Tensor:
        """Return the likely densities of a batch. `batches` is this process's share, and `replicas` has the others."""
        counts = {site: _replay(recipe, batches, state) for site, recipe in self._recipes.items() if recipe}
        shares = replicas.all_gather((sum(batch.samples for batch in batches), counts))
        samples = sum(size for size, _ in shares)
        totals = {site: math.fsum(each.get(site, math.nan) for size, each in shares if size) for site in counts}
        densities = {site: _rounded(total / samples) for site, total in totals.items() if not math.isnan(total)}
        self._read_ahead = (batches, state, set(densities)) if replicas.size == 1 else None
        return self.as_tensor(densities, device)

    def correct(self, counts: Sequence[Count], samples: int) -> dict[str, float] | None:
        """Return the true densities if some pass used another, and else None. `counts` are those of all processes."""
        self._read_ahead = None
        true = true_densities(counts, samples)
        wrong = any(count.used_density != true[count.site] for count in counts)
        varied = {count.site for count in counts if count.own_density != true[count.site]}
        if any(site.startswith(IN_REENTRANT_CHECKPOINT) for site in varied):
            raise UnsupportedError(
                "a loss inside a checkpoint with use_reentrant=True cannot be averaged over micro-batches with "
                "different counts; pass use_reentrant=False"
            )
        self.uneven = bool(self.uneven or varied)
        return true if wrong else None

    def as_tensor(self, densities: Mapping[str, float], device: torch.device) -> Tensor:
        slots = {self._slots.setdefault(site, len(self._slots)): density for site, density in densities.items()}
        length = max(_MIN_SLOTS, 1 << len(self._slots).bit_length())  # Rarely changes, as that means recompiling.
        return torch.tensor([slots.get(slot, math.nan) for slot in range(length)], dtype=torch.float64).to(device)


def true_densities(counts: Sequence[Count], samples: int) -> dict[str, float]:
    values = defaultdict(list)
    for count in counts:
        values[count.site].append(count.value)
    return {site: _rounded(math.fsum(each) / samples) for site, each in values.items()}


def with_densities(step: Sequence[MicroBatch], densities: Tensor) -> list[MicroBatch]:
    return [batch._replace(densities=densities) if batch.samples else batch for batch in step]


def _replay(recipe: Recipe, batches: Sequence[MicroBatch], state: Tensors) -> float:
    """Return a count's sum over micro-batches, or NaN if the recipe does not fit them, as with a hard-coded shape."""
    try:
        with torch.no_grad(), KeyedRNG(make_key(0)):  # A random operation must not use up the global generator.
            leaves = (dict(enumerate(tensors_in(expand((batch.inputs, batch.target))))) for batch in batches)
            counts = [recipe.run({**state, **each}, {}) for each in leaves]
        return math.fsum(torch.stack(counts).tolist()) if counts else 0.0
    except (RuntimeError, LookupError, TypeError, ValueError):
        log.debug("a loss's count cannot be predicted", exc_info=True)
        return math.nan


def _rounded(density: float) -> float:
    """Drop the last bits, which depend on the order of the sum, so that a prediction can equal the true density."""
    if not math.isfinite(density):
        return density
    mantissa, exponent = math.frexp(density)
    return math.ldexp(round(mantissa * 2**_MANTISSA_BITS), exponent - _MANTISSA_BITS)
