"""How well a model does on labelled images, and how sure that is."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from treadle.vision.data.loading.loader import Inputs

MISTAKES_KEPT = 48
TOP_5_FROM = 10
"""With fewer classes, five guesses cover most of them."""
_Z = 1.959963984540054
"""A normal variable lies within this many deviations 95% of the time."""


class Answers(NamedTuple):
    """An entry for each image."""

    labels: NDArray[np.int64]
    predictions: NDArray[np.int64]
    probabilities: NDArray[np.float64]
    """Of the prediction."""
    losses: NDArray[np.float64]
    in_top_5: NDArray[np.bool_]


class Scores:
    """Add all outputs first, and then read."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._parts: list[list[NDArray[Any]]] = []

    def add(self, logits: Tensor, targets: NDArray[np.int64]) -> Self:
        """Count the next images of the set."""
        labels, logs = torch.from_numpy(targets), logits.double().log_softmax(-1)
        losses, (best, guesses) = -logs.gather(1, labels[:, None])[:, 0], logs.max(-1)
        # Ties go to the lower class number, as they do for the prediction.
        top = logs.sort(dim=-1, descending=True, stable=True).indices[:, :5]
        self._parts.append([x.numpy() for x in (labels, guesses, best.exp(), losses, (top == labels[:, None]).any(1))])
        return self

    @cached_property
    def answers(self) -> Answers:
        return Answers(*map(np.concatenate, zip(*self._parts, strict=True)))

    @cached_property
    def confusion(self) -> Counter[tuple[int, int]]:
        """Images by their label and by the prediction."""
        return Counter(zip(self.answers.labels.tolist(), self.answers.predictions.tolist(), strict=True))

    def mistakes(self) -> list[int]:
        """Return the images that have the greatest losses, of those that are wrong."""
        wrong = np.flatnonzero(self.answers.labels != self.answers.predictions)
        return wrong[np.argsort(-self.answers.losses[wrong], kind="stable")[:MISTAKES_KEPT]].tolist()

    def summary(self) -> dict[str, Any]:
        """Macro F1 is the mean over the classes that have images or predictions."""
        (samples, predicted, right), count = self._counts(), len(self.answers.labels)
        low, high = interval(int(right.sum()), count)
        present = samples + predicted > 0
        return {
            "accuracy": int(right.sum()) / count,
            "accuracy_low": low,
            "accuracy_high": high,
            "baseline_accuracy": int(samples.max()) / count,
            "macro_f1": float(np.mean(2 * right[present] / (samples + predicted)[present])),
            **({"top5_accuracy": float(self.answers.in_top_5.mean())} if self._classes >= TOP_5_FROM else {}),
            "loss": math.fsum(self.answers.losses) / count,
            "samples": count,
        }

    def by_class(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """Return a row for each class. A ratio of nothing is None, and `accuracy` is the recall."""
        ranked = sorted(self.confusion, key=self.confusion.__getitem__)
        rivals = {label: class_names[guess] for label, guess in ranked if guess != label}
        columns = zip(class_names, *(counts.tolist() for counts in self._counts()), strict=True)
        return [
            {
                "class": name,
                "samples": samples,
                "precision": right / predicted if predicted else None,
                "recall": right / samples if samples else None,
                "f1": 2 * right / (samples + predicted) if samples + predicted else None,
                "accuracy": right / samples if samples else None,
                "mistaken_for": rivals.get(label),
            }
            for label, (name, samples, predicted, right) in enumerate(columns)
        ]

    def _counts(self) -> list[NDArray[np.int64]]:
        """Return each class's images, its predictions, and those that are both."""
        labels, predictions = self.answers[:2]
        return [np.bincount(x, minlength=self._classes) for x in (labels, predictions, labels[labels == predictions])]


@dataclass(frozen=True)
class Scored:
    """Scores with the images that they are for."""

    name: str
    """Of a set, or `cross_validation`."""
    place: str
    scores: Scores
    reader: "Inputs"

    def record(self, names: tuple[str, ...], prefix: str) -> dict[str, Any]:
        values = dict.fromkeys(names) | self.scores.summary() | {"images": self.place}
        return {f"{prefix}_{key}": value for key, value in values.items()}


def interval(right: int, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share."""
    middle = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return (middle - half if right else 0.0), (middle + half if right < count else 1.0)
