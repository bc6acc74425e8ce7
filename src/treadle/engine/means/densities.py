"""Finds each mean's count per sample over a whole batch, for `MeanInterceptor`.

A micro-batch's backward pass needs those densities before the later micro-batches have run. They are predicted, by
repeating on each micro-batch the few operations that led from the data to the count. The passes report the true counts,
and are run again if those show that a wrong density was used. So a prediction decides only the speed.
"""

import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle.engine.core import KeyedRNG, MicroBatch, Tensors, expand, make_key, tensors_in
from treadle.engine.distributed import Group
from treadle.engine.means.pooling import IN_REENTRANT_CHECKPOINT, Report, pool, rounded
from treadle.engine.means.provenance import Recipe
from treadle.errors import UnsupportedError

log = logging.getLogger("treadle")

_MIN_SLOTS = 32
_OWN = math.nan, math.nan


class Densities:
    """Makes the tensors for `MicroBatch.densities`, which have a row of (density, value) for each site."""

    def __init__(self) -> None:
        self.uneven: bool | None = None
        """Whether micro-batches have ever differed in a density. None before the first batch."""
        self.has_sites = False
        self.mispredicted = True
        """Whether the last batch had to run again, or there has been none."""
        self._slots: dict[str, int] = {}
        self._recipes: dict[str, Recipe | None] = {}
        self._unpooled: set[str] = set()
        self._unknown: Tensor | None = None
        self._read_ahead: tuple[Sequence[MicroBatch], Tensors, set[str]] | None = None

    def lookup(self, site: str, recipe: Recipe | None, densities: Tensor) -> Tensor:
        slot = self._slots.setdefault(site, len(self._slots))
        self._recipes[site] = recipe
        if slot >= len(densities):
            return densities.new_full((2,), math.nan)
        # Predict a new site at once, which saves the first update a second run. A trace has no values to do that with.
        if self._read_ahead and recipe and type(densities) is Tensor and site not in self._read_ahead[2]:
            batches, state, predicted = self._read_ahead
            densities[slot, 0] = rounded(_replay(recipe, batches, state) / sum(batch.samples for batch in batches))
            predicted.add(site)
        return densities[slot]

    def unknown(self, device: torch.device) -> Tensor:
        """Return densities with which each micro-batch uses its own counts."""
        self._read_ahead = None
        if self._unknown is None or len(self._unknown) < len(self._slots):
            self._unknown = self._as_tensor({}, device)
        return self._unknown

    def predict(self, batches: Sequence[MicroBatch], state: Tensors, replicas: Group, device: torch.device) -> Tensor:
        """Return the likely densities of a batch. `batches` is this process's share, and `replicas` has the others."""
        recipes = {site: recipe for site, recipe in self._recipes.items() if recipe and site not in self._unpooled}
        counts = {site: _replay(recipe, batches, state) for site, recipe in recipes.items()}
        shares = replicas.all_gather((sum(batch.samples for batch in batches), counts))
        samples = sum(size for size, _ in shares)
        totals = {site: math.fsum(each.get(site, math.nan) for size, each in shares if size) for site in counts}
        rows = {site: (rounded(total / samples), math.nan) for site, total in totals.items() if not math.isnan(total)}
        self._read_ahead = (batches, state, {*rows, *self._unpooled}) if replicas.size == 1 else None
        return self._as_tensor(rows, device)

    def correct(self, reports: Sequence[Report], device: torch.device) -> Tensor | None:
        """Return the true densities if some pass used others, and else None. `reports` are those of all processes."""
        rows, wrong, self._read_ahead = _true_rows(reports), False, None
        self.uneven, self.has_sites = bool(self.uneven), self.has_sites or any(report.means for report in reports)
        for report in reports:
            for site, _, _, numbers in report.means:
                own = numbers.size / report.samples
                density, value = rows.get(site.name, (own, math.nan))
                used = own if math.isnan(numbers.used_density) else numbers.used_density
                wrong |= (used != density and math.isfinite(own)) or not math.isnan(value)
                self.uneven |= own != density
                if site.stack.startswith(IN_REENTRANT_CHECKPOINT) and (own != density or not math.isnan(value)):
                    raise UnsupportedError(
                        "a loss inside a checkpoint with use_reentrant=True cannot be averaged over micro-batches "
                        "with different counts; pass use_reentrant=False"
                    )
        self._unpooled = {mean.site.name for report in reports for mean in report.means} - rows.keys()
        self.mispredicted = wrong
        return self._as_tensor(rows, device) if wrong else None

    def true(self, reports: Sequence[Report], device: torch.device) -> Tensor:
        return self._as_tensor(_true_rows(reports), device)

    def _as_tensor(self, rows: Mapping[str, tuple[float, float]], device: torch.device) -> Tensor:
        slots = {self._slots.setdefault(site, len(self._slots)): row for site, row in rows.items()}
        length = max(_MIN_SLOTS, 1 << len(self._slots).bit_length())  # Rarely changes, as that means recompiling.
        return torch.tensor([slots.get(slot, _OWN) for slot in range(length)], dtype=torch.float64).to(device)


def with_densities(step: Sequence[MicroBatch], densities: Tensor) -> list[MicroBatch]:
    return [batch._replace(densities=densities) if batch.samples else batch for batch in step]


def _true_rows(reports: Sequence[Report]) -> dict[str, tuple[float, float]]:
    return {site: (each.density, each.value if each.nonlinear else math.nan) for site, each in pool(reports).items()}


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
