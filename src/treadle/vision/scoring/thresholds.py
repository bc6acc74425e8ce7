"""Chooses, for each label, the probability from which it is predicted, so as to maximise that label's F1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Labels
from treadle.vision.scoring.calibration import sigmoid
from treadle.vision.scoring.scores import Floats

DEFAULT = 0.5


def tune(logits: Floats, labels: Labels, weights: NDArray[np.float64] | None = None) -> NDArray[np.float32]:
    """Return a threshold for each column. An image that takes part must not be scored with the result.

    `weights` lets a balanced sample stand for the dataset that it was drawn from.
    """
    columns = zip(sigmoid(logits).T, labels.T, strict=True)
    return np.array([_for_label(*column, weights) for column in columns], np.float32)


def ranking(
    probabilities: NDArray[np.float32], positive: Labels, weights: NDArray[np.float64] | None = None
) -> tuple[Any, Any, Any]:
    """Return the distinct probabilities in falling order, and the images and the positives at or above each."""
    order = np.argsort(-probabilities, kind="stable")
    ranked, counts = probabilities[order], np.ones(len(order)) if weights is None else weights[order]
    ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    return ranked[ends], counts.cumsum()[ends], (counts * positive[order]).cumsum()[ends]


def _for_label(probabilities: NDArray[np.float32], positive: Labels, weights: NDArray[np.float64] | None) -> float:
    """The cut with the very best F1 mostly fits noise, so take one that is nearly as good, and likelier to hold.

    If the probabilities are calibrated, the best threshold is half of the best F1. So that is the first choice, and
    otherwise the nearest cut whose F1 is within half a standard error of the best.
    """
    if not positive.any() or np.isnan(probabilities).any():
        return DEFAULT
    levels, predicted, correct = ranking(probabilities, positive, weights)
    f1 = 2 * correct / (predicted + correct[-1])
    best = f1.argmax()
    jaccard, found = min(f1[best] / (2 - f1[best]), 1), np.count_nonzero(positive[probabilities >= levels[best]])
    error = 2 * np.sqrt(jaccard**2 * (1 - jaccard) / found) / (1 + jaccard) ** 2
    if f1[best] <= f1[-1] + error:  # The best cut does no better than predicting the label for every image.
        return DEFAULT
    ideal, good = f1[best] / 2, f1 >= f1[best] - error / 2
    if (above := np.count_nonzero(levels >= ideal)) and good[above - 1]:
        return float(ideal)
    midpoints = (levels.astype(np.float64) + np.append(levels[1:], 0)) / 2
    cuts = midpoints[good]
    return float(cuts[np.abs(cuts - ideal).argmin()])
