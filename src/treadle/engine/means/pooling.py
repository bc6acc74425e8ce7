"""Decides which of the means that a batch's parts have reported are parts of one mean over the whole batch.

The others keep their own counts, and so are averaged by samples.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

IN_REENTRANT_CHECKPOINT = "reentrant"
"""Starts the stack of a mean whose gradient comes from a recomputation, which no mode sees."""
UNUSED = "unused"
"""The slope derivation of a mean that the loss is not known to use."""
_MANTISSA_BITS = 40


class Site(NamedTuple):
    """Identifies a mean across micro-batches and processes."""

    stack: str
    turn: int
    """Counts the calls from the same stack, as in a loop."""
    function: str
    spans_batch: bool
    """Whether the count is known to cover all of the micro-batch's samples."""
    written_out: bool
    """Whether it is a plain division of two sums, which may be anything unless it reaches a score."""

    @property
    def name(self) -> str:
        return f"{self.stack}.{self.turn}"


class Numbers(NamedTuple):
    size: float
    """The mean's count."""
    total: float
    used_density: float
    used_value: float
    slope: float
    """The score's derivative by the mean, or NaN if no score is known to use it."""


class Mean(NamedTuple):
    site: Site
    nonlinear: bool
    scalar_formula: bool
    numbers: Any
    """A tensor of the `Numbers`, until `on_host` has read it."""
    count_derivation: str | None = None
    slope_derivation: str | None = None
    """See `derivations.py`. None where they are unknown, and on a CPU, where reading the numbers costs nothing."""


class Report(NamedTuple):
    """The means of one call of the model, or of one replica's scores, in the order that they were taken."""

    scope: tuple[int, bool]
    """The first stage of the code that ran, and whether it was the model."""
    samples: int
    means: list[Mean]


class Pooled(NamedTuple):
    density: float
    value: float
    nonlinear: bool
    share: float
    """The fraction of the samples whose micro-batches took this mean. The others skipped it."""


def on_host(reports: Sequence[Report]) -> list[Report]:
    """Read the reports' tensors, with one copy from the device, unless they have been read."""
    tensors = [mean.numbers for report in reports for mean in report.means]
    if not tensors or isinstance(tensors[0], Numbers):
        return list(reports)
    rows = iter(torch.stack(tensors).tolist())
    return [each._replace(means=[x._replace(numbers=Numbers(*next(rows))) for x in each.means]) for each in reports]


def pool(reports: Sequence[Report]) -> dict[str, Pooled]:
    """Return the whole batch's figures for each site that is to use them."""
    scopes, pooled = defaultdict(list), dict[str, Pooled]()
    for report in reports:
        scopes[report.scope].append(report)
    for scope in scopes.values():
        samples = sum(report.samples for report in scope)
        looped = {mean.site.stack for report in scope for mean in report.means if mean.site.turn > 1}
        groups = [([mean for _, mean in each], sum(size for size, _ in each) / samples) for each in _groups(scope)]
        # If one turn of a loop keeps its own count, all do.
        apart = {mean.site.stack for means, share in groups if not _is_one_mean(means, looped, share) for mean in means}
        for means, share in groups:
            if apart.isdisjoint(mean.site.stack for mean in means):
                count, total = (math.fsum(mean.numbers[field] for mean in means) for field in (0, 1))
                value = rounded(total / count) if count else math.nan
                figures = Pooled(rounded(count / samples), value, any(mean.nonlinear for mean in means), share)
                pooled |= {mean.site.name: figures for mean in means}
    return pooled


def rounded(number: float) -> float:
    """Drop the last bits, which depend on the order of a sum, so that a prediction can equal the true density."""
    if not math.isfinite(number):
        return number
    mantissa, exponent = math.frexp(number)
    return math.ldexp(round(mantissa * 2**_MANTISSA_BITS), exponent - _MANTISSA_BITS)


def _groups(reports: Sequence[Report]) -> Iterator[list[tuple[int, Mean]]]:
    """Yield the (samples, mean) pairs that correspond to each other."""
    positions = {(mean.site.name, index) for report in reports for index, mean in enumerate(report.means)}
    same_calls = len({tuple(mean.site.function for mean in report.means) for report in reports}) == 1
    if same_calls and len(positions) == len(dict(positions)):  # They may be on different branches of an `if`.
        yield from map(list, zip(*([(each.samples, mean) for mean in each.means] for each in reports), strict=True))
        return
    by_site = defaultdict(list)
    for report in reports:
        for mean in report.means:
            by_site[mean.site.name].append((report.samples, mean))
    # A mean that some micro-batches lack was skipped there, as when its count is 0, unless they took others instead.
    taken = sorted({frozenset(mean.site.name for mean in report.means) for report in reports}, key=len)
    nested = all(fewer <= more for fewer, more in itertools.pairwise(taken))
    yield from (group for group in by_site.values() if nested or len(group) == len(reports))


def _is_one_mean(means: Sequence[Mean], looped: set[str], share: float) -> bool:
    slopes = [mean.numbers.slope for mean in means if mean.numbers.size and not math.isnan(mean.numbers.slope)]
    if any(mean.site.stack in looped and not mean.site.spans_batch for mean in means):
        return False  # It may be a loop over the samples.
    if any(mean.nonlinear for mean in means):
        return share == 1 and all(mean.scalar_formula for mean in means)
    if not slopes:
        return not any(mean.site.written_out for mean in means)
    # A factor that differs among micro-batches, such as their counts, is the user's own weighting.
    return all(math.isclose(slope, slopes[0], rel_tol=1e-6) for slope in slopes)
