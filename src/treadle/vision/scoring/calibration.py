"""Temperature scaling, and measures of how well probabilities match how often they come true."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Labels
from treadle.vision.scoring.records import Floats, Record

MIN_IMAGES = 20
"""Fewer held-out images say too little about the temperature, which then stays 1."""
BINS = 10
ACCURACIES = (95, 99)
"""The accuracies, in percent, for which a threshold is reported."""
_MAX_TEMPERATURE = 20
_MAX_LOGITS = 1 << 21


def fit_temperature(logits: Floats, labels: Labels) -> float:
    """Return the number to divide the logits by, so that the held-out cross-entropy is lowest.

    `labels` has a class for each image, or a row of 0 and 1 for several labels. As in Platt's method, the images count
    as if one more had gone the other way. Otherwise a set without mistakes would make every answer certain.
    """
    if len(logits) < MIN_IMAGES or not np.isfinite(logits).all():
        return 1.0
    rows = slice(None, None, math.ceil(logits.size / _MAX_LOGITS))
    logits, labels = logits[rows].astype(np.float64), labels[rows]
    doubt = 1 / (len(logits) + 2)
    if labels.ndim == 2:
        observed = (logits * np.where(labels > 0, 1 - doubt / labels.shape[1], doubt / labels.shape[1])).sum()
        return _solve(lambda temperature: (logits * sigmoid(logits / temperature)).sum() - observed)
    logits -= logits.max(1, keepdims=True)
    is_true = np.arange(logits.shape[1]) == labels[:, None]
    observed = (1 - doubt) * logits[is_true].sum() + doubt * np.where(is_true, -np.inf, logits).max(1).sum()

    def slope(temperature: float) -> float:
        weights = np.exp(logits / temperature)
        return ((weights * logits).sum(1) / weights.sum(1)).sum() - observed

    return _solve(slope)


def _solve(slope: Callable[[float], float]) -> float:
    """Bisect for the zero of the loss's slope in 1 / temperature. The loss is convex in that, so there is one."""
    low, high = -math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE)
    if slope(math.exp(low)) == slope(math.exp(high)):  # The logits are all equal.
        return 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if slope(math.exp(middle)) > 0 else (low, middle)
    return math.exp((low + high) / 2)


@np.errstate(invalid="ignore")
def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64))).astype(logits.dtype)


def tempered(thresholds: Floats, temperature: float) -> Floats:
    """Return what a multi-label model's thresholds become when their logits are divided."""
    with np.errstate(divide="ignore"):
        exact = thresholds.astype(np.float64)
        return sigmoid((np.log(exact) - np.log1p(-exact)) / temperature).astype(thresholds.dtype)


class Bin(NamedTuple):
    size: int
    probability: float
    frequency: float


class Acceptance(NamedTuple):
    """The most answers that reach an accuracy, when those with a confidence below the threshold are set aside."""

    accuracy: int
    size: int
    threshold: float | None


class Reliability(NamedTuple):
    probabilities: Floats
    came_true: NDArray[np.bool_]
    confidences: Floats
    """For each image, the probability that its whole answer is right."""
    is_right: NDArray[np.bool_]

    def bins(self) -> list[Bin]:
        """Group the probabilities into `BINS` of equal width, and leave out the empty ones."""
        probabilities = np.nan_to_num(self.probabilities.ravel())
        index = np.minimum(probabilities * BINS, BINS - 1).astype(int)
        sums = (np.bincount(index, x, BINS).tolist() for x in (None, probabilities, self.came_true.ravel()))
        return [Bin(count, stated / count, true / count) for count, stated, true in zip(*sums, strict=True) if count]

    def error(self) -> float:
        """Return the expected calibration error: the mean gap between a bin's probability and its frequency."""
        return sum(x.size * abs(x.probability - x.frequency) for x in self.bins()) / self.probabilities.size

    def acceptances(self) -> list[Acceptance]:
        """Each threshold has three decimals, so that it gives the same count when a user types it."""
        levels = np.floor(np.nan_to_num(self.confidences).astype(np.float64) * 1000).astype(int)
        accepted, right = (np.bincount(levels, x, 1001)[::-1].cumsum()[::-1] for x in (None, self.is_right))
        occupied, found = np.unique(levels), []
        for accuracy in ACCURACIES:
            good = occupied[100 * right[occupied] >= accuracy * accepted[occupied]].tolist()
            found.append(Acceptance(accuracy, *((int(accepted[good[0]]), good[0] / 1000) if good else (0, None))))
        return found

    def record(self) -> Record:
        record: Record = {"calibration_error": self.error()}
        for accuracy, count, threshold in self.acceptances():
            record |= {f"accepted_at_{accuracy}": count / len(self.is_right), f"threshold_at_{accuracy}": threshold}
        return record
