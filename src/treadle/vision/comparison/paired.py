"""The difference between two models' scores on the same images, with a paired 95% interval.

Pairing removes the noise that comes from which images were held out, so the interval is much narrower than the two
models' own intervals suggest. Like those, it assumes that the images are independent.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.vision.scoring.intervals import Z
from treadle.vision.scoring.metrics import Metric, number, percent
from treadle.vision.scoring.multi_label import MultiLabelScores
from treadle.vision.scoring.regression import RegressionScores
from treadle.vision.scoring.scores import Scores

_MIN_IMAGES = 20
"""On fewer, the normal interval and the bootstrap's are too narrow."""
_RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 1 << 22


class Difference(NamedTuple):
    """The second model's main score minus the first's."""

    value: float
    low: float
    high: float

    def verdict(self, metric: Metric) -> str:
        """Return `better`, `worse`, or `unclear` if the interval includes 0."""
        if self.low <= 0 <= self.high:
            return "unclear"
        return "better" if (self.low > 0) != metric.is_error else "worse"

    def text(self, metric: Metric) -> str:
        """A difference of percentages is in points."""
        value, low, high = (
            f"{100 * x:+.1f}" if metric.format is percent else "+" * (x >= 0) + metric.format(x + 0.0) for x in self
        )
        return f"{value}{' points' * (metric.format is percent)} ({low} to {high})"


def difference(first: Scores, second: Scores) -> Difference | None:
    """Compare accuracy, macro F1 or mean absolute error, by task. Return None if too few images define an interval."""
    if isinstance(first, MultiLabelScores):
        return _of_macro_f1(first, second)
    if isinstance(first, RegressionScores):
        before, after = (np.abs(each.predicted - each.true).mean(1) for each in (first, second))
        return _of_mean(after - before)
    return _of_accuracy(*(each.predicted == each.true for each in (first, second)))


def agreement_text(first: Scores, second: Scores) -> str:
    """Say how alike the predictions are. It needs no labels, so the models may have trained on the images."""
    if isinstance(first, RegressionScores):
        return f"the predictions differ by {number(np.abs(first.predicted - second.predicted).mean(), 2)} on average"
    same = (first.predicted == second.predicted).reshape(len(first.true), -1).all(1)
    return f"the predictions agree on {same.sum():,} of {len(same):,} images"


def _of_accuracy(before: NDArray[np.bool_], after: NDArray[np.bool_]) -> Difference:
    """Bonett and Price's interval (2012): Wald's, with one image added to each kind of disagreement.

    Unlike the bootstrap's, it does not shrink to a point when the models rarely disagree.
    """
    won, lost, count = int((after & ~before).sum()), int((before & ~after).sum()), len(before) + 2
    middle = (won - lost) / count
    half = Z * math.sqrt(((won + lost + 2) / count - middle**2) / count)
    return Difference((won - lost) / len(before), max(middle - half, -1), min(middle + half, 1))


def _of_mean(changes: NDArray[np.float64]) -> Difference | None:
    if len(changes) < _MIN_IMAGES:
        return None
    mean, half = float(changes.mean()), Z * float(changes.std(ddof=1)) / math.sqrt(len(changes))
    return Difference(mean, mean - half, mean + half)


def _of_macro_f1(first: Scores, second: Scores) -> Difference | None:
    """A percentile bootstrap, in which both models get the same resamples of the images."""
    count, generator = len(first.true), np.random.default_rng(0)
    terms = [np.array([x.true & x.predicted, x.true != x.predicted], np.float32) for x in (first, second)]
    if count < _MIN_IMAGES or not all(each.any() for each in terms):
        return None
    rows = min(max(_WEIGHTS_AT_ONCE // count, 1), _RESAMPLES)
    weights = (generator.multinomial(count, np.full(count, 1 / count), rows) for _ in range(0, _RESAMPLES, rows))
    low, high = np.nanquantile(np.concatenate([_f1_change(terms, each) for each in weights]), [0.025, 0.975])
    return Difference(float(_f1_change(terms, np.ones((1, count)))[0]), float(low), float(high))


@np.errstate(invalid="ignore")
def _f1_change(terms: Sequence[Any], weights: NDArray[Any]) -> NDArray[np.float64]:
    """Return the change of macro F1 for each row of image weights. `terms` has each model's hits and errors."""
    sums = ((weights.astype(np.float32) @ each).astype(np.float64) for each in terms)
    before, after = (
        np.nansum(2 * hits / (2 * hits + errors), 1) / np.count_nonzero(hits + errors, axis=1) for hits, errors in sums
    )
    return after - before
