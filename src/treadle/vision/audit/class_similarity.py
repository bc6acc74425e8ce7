"""Classifies an image by how similar it is to its nearest few images of each class.

Its mistakes differ from a linear probe's, so a label that both reject is more likely to be wrong.
"""

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.splits.sampling import Indices

_NEAREST = 5
_ROWS_AT_ONCE = 1024

Features = NDArray[np.float32]


class ClassSimilarity:
    """Compares images with a sample of bounded size, so the time is linear in their number."""

    def __init__(self, features: Features, labels: Indices, folds: Indices, classes: int) -> None:
        self._mean, variances = features.mean(0), features.var(0)
        self._scale = (variances + 0.01 * variances.mean() + 1e-20) ** -0.5
        self._sample, self._folds = self._directions(features), folds
        self._members = [np.flatnonzero(labels == label) for label in range(classes)]

    def __call__(self, features: Features, folds: Indices) -> NDArray[np.float64]:
        """Return, for each image and class, the mean cosine with the nearest images that are in other folds."""
        result = np.zeros((len(features), len(self._members)))
        for start in range(0, len(features), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            cosines = self._directions(features[rows]) @ self._sample.T
            cosines[folds[rows, None] == self._folds] = -np.inf
            for label, members in enumerate(self._members):
                nearest = np.sort(cosines[:, members])[:, -_NEAREST:]
                is_known = np.isfinite(nearest)
                result[rows, label] = nearest.sum(1, where=is_known) / is_known.sum(1).clip(min=1)
        return result

    def _directions(self, features: Features) -> Features:
        standardised = (features - self._mean) * self._scale
        return standardised / np.linalg.norm(standardised, axis=1, keepdims=True).clip(min=1e-20)
