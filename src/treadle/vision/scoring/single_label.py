"""The single-label task: softmax and cross-entropy, scored by accuracy, F1 and the confusion matrix."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Labels
from treadle.vision.scoring import intervals
from treadle.vision.scoring.calibration import Reliability
from treadle.vision.scoring.metrics import decimals, percent
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Cell, Column, Floats, Scores, no_better_than, retrieval_scores, worst
from treadle.vision.scoring.task import BasePrediction, Task

MIN_CLASSES_FOR_TOP_5 = 10
"""With fewer classes, top-5 accuracy is close to 100% and says nothing."""


@dataclass(frozen=True)
class Prediction(BasePrediction):
    label: str
    probabilities: dict[str, float]
    """The probability of each class name, in the model's order."""


class SingleLabel(Task):
    """Each image has one class. Its label is the class's number."""

    score_names = (
        *("accuracy", "accuracy_low", "accuracy_high", "baseline_accuracy"),
        *("balanced_accuracy", "balanced_accuracy_low", "balanced_accuracy_high", "baseline_balanced_accuracy"),
        *("macro_f1", "macro_f1_low", "macro_f1_high", "top5_accuracy", "loss"),
    )
    training_metrics = ("accuracy",)

    def activation(self, outputs: Floats) -> Floats:
        return np.exp(log_softmax(outputs / self.temperature)).astype(outputs.dtype)

    def inverse_activation(self, activated: Floats) -> Floats:
        return self.temperature * np.log(activated.astype(np.float64).clip(min=np.finfo(np.float32).smallest_subnormal))

    def scores(self) -> "SingleLabelScores":
        return SingleLabelScores(self.names, self.temperature)

    def prediction(self, activated: Sequence[float]) -> Prediction:
        return Prediction(self._top(activated), dict(zip(self.names, activated, strict=True)))

    def confidence(self, activated: Floats) -> Floats:
        return activated.max(-1)

    def margin(self, activated: Floats) -> Floats:
        return np.ptp(np.sort(activated)[:, -2:], axis=1)

    def csv_header(self) -> list[str]:
        return ["label", "probability", *(f"p({name})" for name in self.names)]

    def csv_row(self, activated: Sequence[float]) -> list[Cell]:
        return [self._top(activated), max(activated), *activated]

    def table_columns(self) -> dict[str, Sequence[str]]:
        return {"label": self.names, "probability": ()}

    def table_row(self, activated: Sequence[float]) -> list[str]:
        return [self._top(activated), f"{max(activated):11.1%}"]

    def format_baseline(self, scores: Record) -> str:
        return f"always predicting the most common class scores {scores['baseline_accuracy']:.1%}"

    def _top(self, activated: Sequence[float]) -> str:
        return self.names[activated.index(max(activated))]


class _ImageResults(NamedTuple):
    """Arrays with one entry for each image."""

    labels: NDArray[np.int64]
    predictions: NDArray[np.int64]
    probabilities: NDArray[np.float64]
    """The probability of the predicted class."""
    losses: NDArray[np.float64]
    in_top_5: NDArray[np.bool_]


class SingleLabelScores(Scores):
    columns = (
        Column("class", "class"),
        Column("samples", "images", "{:,}".format),
        Column("precision", "precision", percent),
        Column("recall", "recall", percent),
        Column("f1", "F1", decimals),
        Column("mistaken_for", "most often mistaken for"),
    )

    def __init__(self, names: Sequence[str], temperature: float = 1) -> None:
        super().__init__()
        self._names, self._temperature = names, temperature

    def _per_image(self, outputs: Floats, labels: Labels) -> list[NDArray[Any]]:
        log_probs = log_softmax(outputs / self._temperature)
        # A stable sort breaks ties towards the lower class index, so the top 5 always include the prediction.
        top = np.argsort(-log_probs, axis=1, kind="stable")[:, :5]
        losses = -log_probs[np.arange(len(labels)), labels]
        return [labels, log_probs.argmax(1), np.exp(log_probs.max(1)), losses, (top == labels[:, None]).any(1)]

    @cached_property
    def _results(self) -> _ImageResults:
        return _ImageResults(*self._arrays)

    @cached_property
    def confusion(self) -> Counter[tuple[int, int]]:
        """The number of images for each (label, prediction)."""
        return Counter(zip(self._results.labels.tolist(), self._results.predictions.tolist(), strict=True))

    def summary(self) -> Record:
        """Balanced accuracy averages the classes that have images, and macro F1 also those that are predicted."""
        (samples, predicted, correct), count = self._counts(), len(self._results.labels)
        labelled, present = samples > 0, samples + predicted > 0
        ends = {
            "accuracy": intervals.wilson(correct.sum(), count),
            "balanced_accuracy": intervals.of_mean_recall(correct[labelled], samples[labelled]),
            "macro_f1": intervals.of_macro_f1(correct[present], (samples + predicted - 2 * correct)[present]),
        }
        top_5 = {"top5_accuracy": float(self._results.in_top_5.mean())}
        return {
            "accuracy": int(correct.sum()) / count,
            "baseline_accuracy": int(samples.max()) / count,
            "balanced_accuracy": float(np.mean(correct[labelled] / samples[labelled])),
            "baseline_balanced_accuracy": 1 / int(labelled.sum()),
            "macro_f1": float(np.mean(2 * correct[present] / (samples + predicted)[present])),
            **{f"{key}_{end}": float(x) for key in ends for end, x in zip(("low", "high"), ends[key], strict=True)},
            **(top_5 if len(self._names) >= MIN_CLASSES_FOR_TOP_5 else {}),
            "loss": math.fsum(self._results.losses) / count,
            "samples": count,
        }

    def by_class(self) -> list[Record]:
        """A row's `accuracy` is its recall."""
        ranked = sorted(self.confusion, key=self.confusion.__getitem__)
        mistaken_for = {label: self._names[prediction] for label, prediction in ranked if prediction != label}
        rows = map(retrieval_scores, *(counts.tolist() for counts in self._counts()))
        return [
            {"class": name, **row, "accuracy": row["recall"], "mistaken_for": mistaken_for.get(label)}
            for label, (name, row) in enumerate(zip(self._names, rows, strict=True))
        ]

    def weakest_first(self) -> list[Record]:
        return sorted((row for row in self.by_class() if row["f1"] is not None), key=lambda row: row["f1"])

    def mistakes(self) -> list[int]:
        return worst(self._results.losses, self._results.labels != self._results.predictions)

    def describe(self, index: int) -> tuple[str, str]:
        label, prediction, probability = (array[index] for array in self._arrays[:3])
        return self._names[label], f"{self._names[prediction]} ({probability:.1%})"

    def worst_output(self, index: int) -> int:
        return int(self._results.predictions[index])

    def reliability(self) -> Reliability:
        answers = self._results.probabilities, self._results.labels == self._results.predictions
        return Reliability(*answers, *answers)

    def table(self) -> tuple[list[str], Iterator[list[Cell]]]:
        results = zip(*self._arrays[:4], strict=True)
        rows = ([self._names[label], self._names[prediction], *numbers] for label, prediction, *numbers in results)
        return ["label", "prediction", "probability", "loss"], rows

    def warning(self) -> str | None:
        """A model that finds the rare classes may be less accurate than the baseline, and still gets no warning."""
        counts, scores = self._counts()[0], self.summary()
        finds_classes = scores["balanced_accuracy_low"] > scores["baseline_balanced_accuracy"]
        if np.count_nonzero(counts) < 2 or scores["accuracy"] > scores["baseline_accuracy"] or finds_classes:
            return None
        name = self._names[int(counts.argmax())]
        return no_better_than(f"always predicting {name!r}, which scores {scores['baseline_accuracy']:.1%}")

    def _counts(self) -> list[NDArray[np.int64]]:
        """Return, for each class, the numbers of images, of predictions and of correct predictions."""
        labels, predictions = self._results[:2]
        return [
            np.bincount(x, minlength=len(self._names)) for x in (labels, predictions, labels[labels == predictions])
        ]


@np.errstate(invalid="ignore")
def log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
