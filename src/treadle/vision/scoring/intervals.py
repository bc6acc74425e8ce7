"""95% confidence intervals of scores. They assume that the images are independent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Z = 1.959963984540054
"""The z-score of a two-sided 95% interval."""

Interval = tuple[float, float]


def wilson(correct: Any, count: Any) -> tuple[Any, Any]:
    """Return the Wilson score interval of a proportion, or of each in an array."""
    middle = (correct + Z**2 / 2) / (count + Z**2)
    half = Z * np.sqrt(correct * (count - correct) / count + Z**2 / 4) / (count + Z**2)
    return (middle - half) * (correct > 0), np.maximum(middle + half, correct == count).clip(max=1)


def of_mean_recall(correct: NDArray[np.int64], samples: NDArray[np.int64]) -> Interval:
    return _of_average(correct / samples, *wilson(correct, samples))


def of_macro_f1(correct: NDArray[np.int64], errors: NDArray[np.int64]) -> Interval:
    """F1 is 2J / (1 + J), where J = correct / (correct + errors) is a proportion, so J's Wilson interval maps to it."""
    shares = correct / (correct + errors), *wilson(correct, correct + errors)
    return _of_average(*(2 * share / (1 + share) for share in shares))


def of_mean(values: NDArray[np.float64]) -> Interval:
    """Return the normal interval of the mean of non-negative values."""
    half = Z * values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else 0
    return max(float(values.mean() - half), 0), float(values.mean() + half)


def _of_average(values: NDArray[np.float64], lows: NDArray[np.float64], highs: NDArray[np.float64]) -> Interval:
    """Combine the intervals of independent estimates by adding their half-widths in quadrature, on each side."""
    below, above = (np.linalg.norm(values - ends) / len(values) for ends in (lows, highs))
    return max(float(values.mean() - below), 0), min(float(values.mean() + above), 1)
