"""The multi-label task: a sigmoid and a threshold for each label, scored by F1 and average precision."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Labels
from treadle.vision.scoring import intervals
from treadle.vision.scoring.calibration import Reliability, sigmoid
from treadle.vision.scoring.metrics import METRICS, decimals, percent
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Cell, Column, Floats, Scores, no_better_than, retrieval_scores, worst
from treadle.vision.scoring.task import BasePrediction, Task
from treadle.vision.scoring.thresholds import ranking

SEPARATOR = ";"
_NO_LABELS = "(none)"
_RESOLUTION = 2.0**-25
"""ONNX Runtime's sigmoid returns 0 or 1 for a probability that is about this close to them."""


@dataclass(frozen=True)
class MultiLabelPrediction(BasePrediction):
    labels: list[str]
    """The labels whose probability is at least their threshold, in the model's order."""
    probabilities: dict[str, float]


@dataclass(frozen=True, eq=False)
class MultiLabel(Task):
    """An image has any number of labels. Its loss is the binary cross-entropy, summed over the labels."""

    thresholds: NDArray[np.float32]
    """The model's own, one for each label."""
    fold_thresholds: NDArray[np.float32] | None = None
    """To score a cross-validation: a row for each image, tuned without that image's fold."""

    score_names = (
        *("macro_f1", "macro_f1_low", "macro_f1_high", "baseline_macro_f1", "micro_f1"),
        *("average_precision", "baseline_average_precision", "exact_match", "loss"),
    )

    def activation(self, outputs: Floats) -> Floats:
        return sigmoid(outputs / self.temperature)

    def inverse_activation(self, activated: Floats) -> Floats:
        probabilities = np.where(activated <= 0, _RESOLUTION, activated.astype(np.float64)).clip(max=1 - _RESOLUTION)
        return self.temperature * (np.log(probabilities) - np.log1p(-probabilities))

    def scores(self) -> "MultiLabelScores":
        return MultiLabelScores(self)

    def prediction(self, activated: Sequence[float]) -> MultiLabelPrediction:
        labels = [*compress(self.names, np.array(activated) >= self.thresholds)]
        return MultiLabelPrediction(labels, dict(zip(self.names, activated, strict=True)))

    def confidence(self, activated: Floats) -> Floats:
        """The labels are taken to be independent."""
        return _all_right(activated, activated >= self.thresholds)

    def margin(self, activated: Floats) -> Floats:
        return np.abs(activated - self.thresholds).min(1)

    def csv_header(self) -> list[str]:
        return ["labels", *(f"p({name})" for name in self.names)]

    def csv_row(self, activated: Sequence[float]) -> list[Cell]:
        return [SEPARATOR.join(self.prediction(activated).labels), *activated]

    def table_columns(self) -> dict[str, Sequence[str]]:
        return {"labels": [", ".join(f"{name} (100.0%)" for name in self.names)]}

    def table_row(self, activated: Sequence[float]) -> list[str]:
        return [_with_probabilities(self.names, activated, np.array(activated) >= self.thresholds)]

    def format_baseline(self, scores: Record) -> str:
        return f"always predicting every label scores a macro F1 of {scores['baseline_macro_f1']:.3f}"


class MultiLabelScores(Scores):
    columns = (
        Column("class", "label"),
        Column("samples", "images", "{:,}".format),
        Column("precision", "precision", percent),
        Column("recall", "recall", percent),
        Column("f1", "F1", decimals),
        Column("average_precision", "average precision", decimals),
        Column("threshold", "threshold", decimals),
    )

    def __init__(self, task: MultiLabel) -> None:
        super().__init__()
        self._task = task

    def _per_image(self, outputs: Floats, labels: Labels) -> list[NDArray[Any]]:
        losses = np.logaddexp(0, np.where(labels > 0, -outputs, outputs) / self._task.temperature).sum(1)
        return [labels > 0, self._task.activation(outputs).astype(np.float32), losses]

    @property
    def by_fold(self) -> bool:
        return self._task.fold_thresholds is not None

    @cached_property
    def predicted(self) -> NDArray[np.bool_]:
        return self._arrays[1] >= (self._task.fold_thresholds if self.by_fold else self._task.thresholds)

    @cached_property
    def _average_precisions(self) -> list[float | None]:
        return [*map(_average_precision, self._arrays[1].T, self._arrays[0].T)]

    def summary(self) -> Record:
        """Macro F1 averages the labels that have images or predictions, and average precision those with images."""
        (samples, predicted, correct), (labels, _, losses) = self._counts(), self._arrays
        present, shares = samples + predicted > 0, samples[samples > 0] / len(labels)
        correct, errors = correct[present], (samples + predicted - 2 * correct)[present]
        low, high = intervals.of_macro_f1(correct, errors) if present.any() else (None, None)
        precisions = [each for each in self._average_precisions if each is not None]
        return {
            "macro_f1": float(np.mean(2 * correct / (2 * correct + errors))) if present.any() else None,
            "macro_f1_low": low,
            "macro_f1_high": high,
            "baseline_macro_f1": float(np.mean(2 * shares / (1 + shares))) if precisions else 0.0,
            "micro_f1": float(2 * correct.sum() / (2 * correct + errors).sum()) if present.any() else None,
            "average_precision": float(np.mean(precisions)) if precisions else None,
            "baseline_average_precision": float(shares.mean()) if precisions else None,
            "exact_match": float((labels == self.predicted).all(1).mean()),
            "loss": math.fsum(losses) / len(labels),
            "samples": len(labels),
        }

    def by_class(self) -> list[Record]:
        """A row's `threshold` is the model's, also in a cross-validation, where each fold is scored with its own."""
        rows = map(retrieval_scores, *(counts.tolist() for counts in self._counts()))
        names, thresholds = self._task.names, self._task.thresholds.tolist()
        return [
            {"class": name, **row, "average_precision": precision, "threshold": threshold}
            for name, row, precision, threshold in zip(names, rows, self._average_precisions, thresholds, strict=True)
        ]

    def weakest_first(self) -> list[Record]:
        return sorted((row for row in self.by_class() if row["f1"] is not None), key=lambda row: row["f1"])

    def mistakes(self) -> list[int]:
        return worst(self._arrays[2], (self._arrays[0] != self.predicted).any(1))

    def describe(self, index: int) -> tuple[str, str]:
        names, (labels, probabilities, _) = self._task.names, self._arrays
        predicted = _with_probabilities(names, probabilities[index].tolist(), self.predicted[index])
        return ", ".join(compress(names, labels[index])) or _NO_LABELS, predicted

    def worst_output(self, index: int) -> int:
        labels, probabilities = (array[index] for array in self._arrays[:2])
        return int(np.where(labels != self.predicted[index], np.abs(labels - probabilities), -1).argmax())

    def reliability(self) -> Reliability:
        (labels, probabilities, _), predicted = self._arrays, self.predicted
        return Reliability(probabilities, labels, _all_right(probabilities, predicted), (labels == predicted).all(1))

    def table(self) -> tuple[list[str], Iterator[list[Cell]]]:
        names = self._task.names
        rows = (
            [*(SEPARATOR.join(compress(names, x)) for x in (labels, predicted)), loss, *probabilities.tolist()]
            for labels, probabilities, loss, predicted in zip(*self._arrays, self.predicted, strict=True)
        )
        return ["label", "prediction", "loss", *(f"p({name})" for name in names)], rows

    def warning(self) -> str | None:
        scores = self.summary()
        if scores["baseline_macro_f1"] in (0, 1) or scores["macro_f1"] > scores["baseline_macro_f1"]:
            return None
        baseline = METRICS["macro_f1"].format(scores["baseline_macro_f1"])
        return no_better_than(f"always predicting every label, which scores a macro F1 of {baseline}")

    def _counts(self) -> list[NDArray[np.int64]]:
        """Return, for each label, the numbers of images, of predictions and of correct predictions."""
        return [x.sum(0) for x in (self._arrays[0], self.predicted, self._arrays[0] & self.predicted)]


def _all_right(probabilities: Floats, predicted: NDArray[np.bool_]) -> Floats:
    return np.where(predicted, probabilities, 1 - probabilities).prod(-1, np.float64)


def _average_precision(probabilities: NDArray[np.float32], positive: NDArray[np.bool_]) -> float | None:
    """Return the mean, over the positives, of the precision at each one's probability. There is no interpolation."""
    if not positive.any():
        return None
    _, predicted, correct = ranking(probabilities, positive)
    return float(np.diff(correct, prepend=0) @ (correct / predicted) / correct[-1])


def _with_probabilities(names: Sequence[str], probabilities: Sequence[float], chosen: NDArray[np.bool_]) -> str:
    return ", ".join(f"{names[i]} ({probabilities[i]:.1%})" for i in np.flatnonzero(chosen).tolist()) or _NO_LABELS
