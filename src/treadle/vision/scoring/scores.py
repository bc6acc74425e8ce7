"""Classification metrics on labelled images: accuracy with its interval, F1 and the confusion matrix."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.vision.data.loading.loader import InputSource

MISTAKES_KEPT = 48
MIN_CLASSES_FOR_TOP_5 = 10
"""With fewer classes, top-5 accuracy is close to 100% and says nothing."""
_Z = 1.959963984540054
"""The z-score of a two-sided 95% interval."""


class ImageResults(NamedTuple):
    """Arrays with one entry for each image."""

    labels: NDArray[np.int64]
    predictions: NDArray[np.int64]
    probabilities: NDArray[np.float64]
    """The probability of the predicted class."""
    losses: NDArray[np.float64]
    in_top_5: NDArray[np.bool_]


class Scores:
    """Accumulates batches of logits. Finish calling `add` before reading any result, since results are cached."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._parts: list[list[NDArray[Any]]] = []

    def add(self, logits: Tensor, targets: NDArray[np.int64]) -> Self:
        labels, log_probs = torch.from_numpy(targets), logits.double().log_softmax(-1)
        losses, (best, predicted) = -log_probs.gather(1, labels[:, None])[:, 0], log_probs.max(-1)
        # A stable sort breaks ties towards the lower class index, so the top 5 always include the prediction.
        top = log_probs.sort(dim=-1, descending=True, stable=True).indices[:, :5]
        in_top_5 = (top == labels[:, None]).any(1)
        self._parts.append([x.numpy() for x in (labels, predicted, best.exp(), losses, in_top_5)])
        return self

    @cached_property
    def per_image(self) -> ImageResults:
        return ImageResults(*map(np.concatenate, zip(*self._parts, strict=True)))

    @cached_property
    def confusion(self) -> Counter[tuple[int, int]]:
        """The number of images for each (label, prediction)."""
        return Counter(zip(self.per_image.labels.tolist(), self.per_image.predictions.tolist(), strict=True))

    def mistakes(self) -> list[int]:
        """Return the indices of the misclassified images with the highest losses."""
        wrong = np.flatnonzero(self.per_image.labels != self.per_image.predictions)
        return wrong[np.argsort(-self.per_image.losses[wrong], kind="stable")[:MISTAKES_KEPT]].tolist()

    def summary(self) -> dict[str, Any]:
        """Return the overall metrics. Macro F1 averages only the classes that have images or predictions."""
        (samples, predicted, correct), count = self._counts(), len(self.per_image.labels)
        low, high = interval(int(correct.sum()), count)
        present, top_5 = samples + predicted > 0, {"top5_accuracy": float(self.per_image.in_top_5.mean())}
        return {
            "accuracy": int(correct.sum()) / count,
            "accuracy_low": low,
            "accuracy_high": high,
            "baseline_accuracy": int(samples.max()) / count,
            "macro_f1": float(np.mean(2 * correct[present] / (samples + predicted)[present])),
            **(top_5 if self._classes >= MIN_CLASSES_FOR_TOP_5 else {}),
            "loss": math.fsum(self.per_image.losses) / count,
            "samples": count,
        }

    def by_class(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """Return a row for each class. A ratio with a zero denominator is None, and `accuracy` is the recall."""
        ranked = sorted(self.confusion, key=self.confusion.__getitem__)
        mistaken_for = {label: class_names[prediction] for label, prediction in ranked if prediction != label}
        columns = zip(class_names, *(counts.tolist() for counts in self._counts()), strict=True)
        return [
            {
                "class": name,
                "samples": samples,
                "precision": correct / predicted if predicted else None,
                "recall": correct / samples if samples else None,
                "f1": 2 * correct / (samples + predicted) if samples + predicted else None,
                "accuracy": correct / samples if samples else None,
                "mistaken_for": mistaken_for.get(label),
            }
            for label, (name, samples, predicted, correct) in enumerate(columns)
        ]

    def _counts(self) -> list[NDArray[np.int64]]:
        """Return, for each class, the numbers of images, of predictions and of correct predictions."""
        labels, predictions = self.per_image[:2]
        return [np.bincount(x, minlength=self._classes) for x in (labels, predictions, labels[labels == predictions])]


@dataclass(frozen=True)
class ScoredSet:
    """The scores of one set, with a reader for its images."""

    name: str
    """`train`, `validation`, `test` or `cross_validation`."""
    description: str
    scores: Scores
    reader: InputSource

    def record(self, names: tuple[str, ...], prefix: str) -> dict[str, Any]:
        values = dict.fromkeys(names) | self.scores.summary() | {"images": self.description}
        return {f"{prefix}_{key}": value for key, value in values.items()}


def interval(correct: int, count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a proportion."""
    middle = (correct + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return (middle - half if correct else 0.0), (middle + half if correct < count else 1.0)
