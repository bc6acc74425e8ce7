"""Estimates how likely each label is to be wrong, from the outputs of models that did not train on it.

A label is taken to be drawn from the model's prediction, except that a share of the labels is replaced at random. That
share, and how sharp the predictions are, are fitted by maximum likelihood. Bayes' rule does the rest. So the same
disagreement counts for less in a clean dataset, or under a weak model.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.vision.audit.findings import Finding
from treadle.vision.data.dataset import Dataset, Labels
from treadle.vision.data.lists.corrections import Action
from treadle.vision.data.splits.sampling import Indices

Floats = NDArray[np.floating[Any]]

MIN_IMAGES = 10
_SHARES = np.geomspace(0.005, 0.45, 20)
_SHARPNESS = np.geomspace(0.5, 4, 13)
_MIN_LISTED = 0.02
_MIN_AGREEMENT = 1 / 3
"""If the model gets less of a class right than this, it has not learnt the class, and its word on it is not taken."""
_DEGREES = 4
"""The degrees of freedom of Student's t, which describes a regression's errors."""
_MAX_FITTED_VALUES = 1 << 21


class _Likelihoods(NamedTuple):
    """How likely each given label is, if it is right and if it is random. The shape is [images, labels of an image]."""

    right: Floats
    random: Floats


class LabelNoise(ABC):
    """`outputs` are logits or, for regression, predictions in the labels' units."""

    def __init__(self, data: Dataset, outputs: Floats, labels: Labels) -> None:
        self._names = data.class_names
        self._prepare(outputs, labels)
        step = outputs.size // _MAX_FITTED_VALUES + 1
        fits = []
        for sharpness in _SHARPNESS:
            right, random = self._likelihoods(outputs[::step], labels[::step], sharpness)
            fits += [(np.log((1 - x) * right + x * random + 1e-300).sum(), -x, sharpness) for x in _SHARES]
        _, share, self.sharpness = max(fits)
        self._share = -share

    def wrong(self, outputs: Floats, labels: Labels) -> Floats:
        """Return the probability that each label is wrong, of shape [images, labels of an image]."""
        right, random = self._likelihoods(outputs, labels, self.sharpness)
        return self._share * random / (self._share * random + (1 - self._share) * right + 1e-300)

    def findings(self, outputs: Floats, labels: Labels, rows: Indices) -> Iterator[Finding]:
        """`rows` has each image's position in the pool."""
        wrong = self.wrong(outputs, labels)
        for i in np.flatnonzero(wrong.max(1) >= _MIN_LISTED):
            suggestion, is_likelier, detail = self._suggest(outputs[i], labels[i], wrong[i])
            if not np.array_equal(suggestion, labels[i]):
                action: Action = "auto" if is_likelier else "keep"
                yield Finding("label", int(rows[i]), float(wrong[i].max()), detail, action, suggestion)

    @abstractmethod
    def _prepare(self, outputs: Floats, labels: Labels) -> None: ...

    @abstractmethod
    def _likelihoods(self, outputs: Floats, labels: Labels, sharpness: float) -> _Likelihoods: ...

    @abstractmethod
    def _suggest(self, outputs: Floats, label: Any, wrong: Floats) -> tuple[Any, bool, str]:
        """Return one image's likeliest other label, whether to train on it unreviewed, and an explanation."""


def fit(data: Dataset, outputs: Floats, labels: Labels) -> LabelNoise:
    kinds: dict[str, type[LabelNoise]] = {"single-label": _Classes, "multi-label": _Flags, "regression": _Numbers}
    return kinds[data.task](data, outputs, labels)


class _Classes(LabelNoise):
    def _prepare(self, outputs: Floats, labels: Labels) -> None:
        agreed, totals = (
            np.bincount(x, minlength=len(self._names)) for x in (labels[outputs.argmax(1) == labels], labels)
        )
        self._is_learnt = agreed >= np.maximum(_MIN_AGREEMENT * totals, 2)

    def _likelihoods(self, outputs: Floats, labels: Labels, sharpness: float) -> _Likelihoods:
        own = np.take_along_axis(_softmax(outputs * sharpness), labels[:, None], 1)
        return _Likelihoods(own, (1 - own) / (len(self._names) - 1))

    def _suggest(self, outputs: Floats, label: Any, wrong: Floats) -> tuple[Any, bool, str]:
        probabilities, best = _softmax(outputs * self.sharpness), outputs.argmax()
        is_likelier = wrong[0] * probabilities[best] > (1 - wrong[0]) * (1 - probabilities[label])
        detail = f"the model gives the suggestion {probabilities[best]:.0%}, and the label {probabilities[label]:.1%}"
        return best, bool(is_likelier and self._is_learnt[label]), detail


class _Flags(LabelNoise):
    def _prepare(self, outputs: Floats, labels: Labels) -> None:
        self._is_learnt = ((outputs > 0) & (labels > 0)).sum(0) >= np.maximum(_MIN_AGREEMENT * labels.sum(0), 2)

    def _likelihoods(self, outputs: Floats, labels: Labels, sharpness: float) -> _Likelihoods:
        own = _sigmoid(np.where(labels, outputs, -outputs) * sharpness)
        return _Likelihoods(own, 1 - own)

    def _suggest(self, outputs: Floats, label: Any, wrong: Floats) -> tuple[Any, bool, str]:
        flipped = (wrong > 0.5) & self._is_learnt
        if not (is_likelier := bool(flipped.any())):
            flipped = (wrong == wrong.max()) & ((outputs > 0) != label)
        probabilities = _sigmoid(outputs * self.sharpness)
        detail = ", ".join(f"{self._names[i]} {probabilities[i]:.0%}" for i in np.flatnonzero(flipped))
        return label ^ flipped, is_likelier, f"the model gives {detail}"


class _Numbers(LabelNoise):
    def _prepare(self, outputs: Floats, labels: Labels) -> None:
        self._low, self._high = labels.min(0), labels.max(0)
        self._range = np.where(self._high > self._low, self._high - self._low, 1)
        self._is_whole = (labels == labels.round()).all(0)
        self._error = np.maximum(np.abs(labels - outputs).mean(0), 1e-3 * self._range)

    def _likelihoods(self, outputs: Floats, labels: Labels, sharpness: float) -> _Likelihoods:
        scale = 1.5 * self._error / sharpness
        density = 3 / 8 * (1 + np.square((labels - outputs) / scale) / _DEGREES) ** (-(_DEGREES + 1) / 2) / scale
        return _Likelihoods(density, np.broadcast_to(1 / (self._range + self._is_whole), density.shape))

    def _suggest(self, outputs: Floats, label: Any, wrong: Floats) -> tuple[Any, bool, str]:
        changed = (wrong > 0.5) | (wrong == wrong.max())
        digits = np.where(self._is_whole, 0, 1 - np.floor(np.log10(self._error))).astype(int).tolist()
        rounded = [*map(round, outputs.clip(self._low, self._high).tolist(), digits)]
        sizes = np.abs(label - outputs) / self._error
        parts = (f"{self._names[i]} is off by {sizes[i]:.1f} times the mean error" for i in np.flatnonzero(changed))
        # A rare value that is right is as far from its prediction as a wrong one, so only the user can tell.
        return np.where(changed, rounded, label) + 0.0, False, ", ".join(parts)


def _softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(-1, keepdims=True)


def _sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits, dtype=np.float64))
