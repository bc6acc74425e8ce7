"""Finds each mean's count per sample over a whole batch, for `MeanInterceptor`.

A micro-batch's backward pass needs those densities before the later micro-batches have run. They are predicted, by
repeating on each micro-batch the few operations that led from the data to the count. The passes report the true counts,
and are run again if those show that a wrong density was used. So a prediction decides only the speed.

On a GPU, reading the counts would make the host wait. So the prediction stays on the device, and the reports are read
only if `derivations.py` cannot confirm it.
"""

import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle.engine.core import KeyedRNG, MicroBatch, Tensors, expand, make_key, tensors_in
from treadle.engine.distributed import Group, world_group
from treadle.engine.hardware import widest_float
from treadle.engine.means.derivations import confirm, count_derivation
from treadle.engine.means.pooling import IN_REENTRANT_CHECKPOINT, Report, on_host, pool, rounded
from treadle.engine.means.provenance import Recipe
from treadle.errors import UnsupportedError

log = logging.getLogger("treadle")

_MIN_SLOTS = 32
_OWN = math.nan, math.nan
_DEVICE_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-11}
"""A prediction that stays on the device is not `rounded`."""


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
        self._on_device: dict[str, str | None] | None = None
        """If this batch's predictions stay on the device, the derivation of each."""

    def lookup(self, site: str, recipe: Recipe | None, densities: Tensor) -> Tensor:
        slot = self._slots.setdefault(site, len(self._slots))
        self._recipes[site] = recipe
        if slot >= len(densities):
            return densities.new_full((2,), math.nan)
        # Predict a new site at once, which saves the first update a second run. A trace has no values to do that with.
        if self._read_ahead and recipe and type(densities) is Tensor and site not in self._read_ahead[2]:
            batches, state, predicted = self._read_ahead
            if self._on_device is None:
                densities[slot, 0] = rounded(_total(recipe, batches, state) / sum(batch.samples for batch in batches))
            else:
                self._on_device |= self._predict_into(densities, {site: recipe}, batches, state)
            predicted.add(site)
        return densities[slot]

    def unknown(self, device: torch.device) -> Tensor:
        """Return densities with which each micro-batch uses its own counts."""
        self._read_ahead = self._on_device = None
        if self._unknown is None or len(self._unknown) < len(self._slots):
            self._unknown = self._as_tensor({}, device)
        return self._unknown

    def predict(self, batches: Sequence[MicroBatch], state: Tensors, replicas: Group, device: torch.device) -> Tensor:
        """Return the likely densities of a batch. `batches` is this process's share, and `replicas` has the others."""
        recipes = {site: recipe for site, recipe in self._recipes.items() if recipe and site not in self._unpooled}
        if device.type != "cpu" and world_group().size == 1:
            densities = self._as_tensor({}, device)
            self._on_device = self._predict_into(densities, recipes, batches, state)
            self._read_ahead = batches, state, {*self._on_device, *self._unpooled}
            return densities
        counts = {site: _total(recipe, batches, state) for site, recipe in recipes.items()}
        shares = replicas.all_gather((sum(batch.samples for batch in batches), counts))
        samples = sum(size for size, _ in shares)
        totals = {site: math.fsum(each.get(site, math.nan) for size, each in shares if size) for site in counts}
        rows = {site: (rounded(total / samples), math.nan) for site, total in totals.items() if not math.isnan(total)}
        self._read_ahead = (batches, state, {*rows, *self._unpooled}) if replicas.size == 1 else None
        return self._as_tensor(rows, device)

    def correct(self, reports: Sequence[Report], device: torch.device) -> Tensor | None:
        """Return the true densities if some pass used others, and else None. `reports` are those of all processes."""
        self._read_ahead, self.has_sites = None, self.has_sites or any(report.means for report in reports)
        # On the device, always predict: to assume that the counts are even would mean reading them.
        self.uneven = bool(self.uneven) or (self._on_device is not None and self.has_sites)
        if self._on_device is not None and confirm(reports, self._on_device):
            self.mispredicted = False
            return None
        reports, tolerance = on_host(reports), 0 if self._on_device is None else _DEVICE_TOLERANCE[widest_float(device)]
        rows, wrong = _true_rows(reports), False
        for report in reports:
            for site, _, _, numbers, *_ in report.means:
                own = numbers.size / report.samples
                density, value = rows.get(site.name, (own, math.nan))
                used = own if math.isnan(numbers.used_density) else numbers.used_density
                wrong |= (not math.isclose(used, density, rel_tol=tolerance) and math.isfinite(own)) or not math.isnan(
                    value
                )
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
        return self._as_tensor(_true_rows(on_host(reports)), device)

    def _predict_into(
        self, densities: Tensor, recipes: Mapping[str, Recipe], batches: Sequence[MicroBatch], state: Tensors
    ) -> dict[str, str | None]:
        """Write the sites' densities without reading the device, and return their derivations."""
        derivations = {}
        for site, recipe in recipes.items():
            counts, is_random = _replay(recipe, batches, state)
            if counts is not None:
                densities[self._slots[site], 0] = counts.sum() / sum(batch.samples for batch in batches)
                derivations[site] = None if is_random else count_derivation(recipe)
        return derivations

    def _as_tensor(self, rows: Mapping[str, tuple[float, float]], device: torch.device) -> Tensor:
        slots = {self._slots.setdefault(site, len(self._slots)): row for site, row in rows.items()}
        length = max(_MIN_SLOTS, 1 << len(self._slots).bit_length())  # Rarely changes, as that means recompiling.
        if not slots:
            return torch.full((length, 2), math.nan, dtype=widest_float(device), device=device)
        return torch.tensor([slots.get(slot, _OWN) for slot in range(length)], dtype=widest_float(device)).to(device)


def with_densities(step: Sequence[MicroBatch], densities: Tensor) -> list[MicroBatch]:
    return [batch._replace(densities=densities) if batch.samples else batch for batch in step]


def _true_rows(reports: Sequence[Report]) -> dict[str, tuple[float, float]]:
    return {site: (each.density, each.value if each.nonlinear else math.nan) for site, each in pool(reports).items()}


def _total(recipe: Recipe, batches: Sequence[MicroBatch], state: Tensors) -> float:
    """Return a count's sum over micro-batches, or NaN if it cannot be replayed."""
    if not batches:
        return 0.0
    counts, _ = _replay(recipe, batches, state)
    return math.nan if counts is None else math.fsum(counts.tolist())


def _replay(recipe: Recipe, batches: Sequence[MicroBatch], state: Tensors) -> tuple[Tensor | None, bool]:
    """Return each micro-batch's count, or None if the recipe does not fit them, and whether the counts are random."""
    try:
        with torch.no_grad(), KeyedRNG(make_key(0)) as rng:  # A random operation must not use up the global generator.
            leaves = (dict(enumerate(tensors_in(expand((batch.inputs, batch.target))))) for batch in batches)
            counts = [recipe.run({**state, **each}, {}) for each in leaves]
        return torch.stack(counts), rng.used
    except (RuntimeError, LookupError, TypeError, ValueError):
        log.debug("a loss's count cannot be predicted", exc_info=True)
        return None, False
