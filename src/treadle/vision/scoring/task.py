"""`Task`: the targets, loss, metrics and activation. It keeps the epoch loop and the linear probe task-agnostic."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Scores

Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]
    """The probability of each class name, in the model's order."""


class Task(ABC):
    curvature: float
    """An upper bound on the loss's second derivative in the outputs. It sets the linear probe's step size."""
    score_names: tuple[str, ...]
    metrics: Mapping[str, Callable[[Tensor, Any], Tensor]]
    """The training metrics that are logged besides the loss."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        """A name for each of the model's outputs."""

    @abstractmethod
    def loss(self, outputs: Tensor, target: Any, smoothing: float) -> Tensor:
        """Return a micro-batch's training loss. With mixup or CutMix, `target` is (labels, other labels, weight)."""

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return a loss for each image."""

    @abstractmethod
    def activation(self, outputs: Tensor) -> Tensor:
        """Map outputs to what `predict` and an exported model return."""

    @abstractmethod
    def prediction(self, activated: Sequence[float]) -> Any: ...

    @abstractmethod
    def strata(self, labels: Labels) -> Labels:
        """Return each image's stratum, for stratified samples and folds."""

    @abstractmethod
    def scores(self) -> Scores:
        """Return an empty `Scores` accumulator."""

    @abstractmethod
    def sort_key(self, record: Record) -> tuple[float, ...]:
        """Return a sort key for validation records. Higher is better."""

    @abstractmethod
    def beats(self, record: Record, baseline: Record) -> bool:
        """Whether `record` is better than `baseline`, on the same images, by more than chance."""

    @abstractmethod
    def is_perfect(self, record: Record) -> bool: ...

    @abstractmethod
    def baseline_warning(self, scores: Record, labels: Labels) -> str | None:
        """Return a warning if the scores are no better than a constant prediction gets on these labels."""

    @abstractmethod
    def format_main_score(self, scores: Record) -> str:
        """Return the main score as text, with its confidence interval."""

    @abstractmethod
    def format_other_scores(self, scores: Record) -> str:
        """Return the other scores as text, with the baseline of a constant prediction."""


class SingleLabel(Task):
    """Each image has one class. Its label is the class's number."""

    curvature = 0.5
    score_names = "accuracy", "accuracy_low", "accuracy_high", "baseline_accuracy", "macro_f1", "top5_accuracy", "loss"

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.metrics = {"accuracy": _correct}

    def loss(self, outputs: Tensor, target: Any, smoothing: float) -> Tensor:
        if isinstance(target, Tensor):
            return F.cross_entropy(outputs, target, label_smoothing=smoothing)
        first, second = (F.cross_entropy(outputs, y, reduction="none", label_smoothing=smoothing) for y in target[:2])
        return target[2] * first + (1 - target[2]) * second

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs, labels, reduction="none")

    def activation(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def prediction(self, activated: Sequence[float]) -> Prediction:
        return Prediction(self.names[activated.index(max(activated))], dict(zip(self.names, activated, strict=True)))

    def strata(self, labels: Labels) -> Labels:
        return labels

    def scores(self) -> Scores:
        return Scores(len(self.names))

    def sort_key(self, record: Record) -> tuple[float, ...]:
        return record["validation_accuracy"], -record["validation_loss"]

    def beats(self, record: Record, baseline: Record) -> bool:
        """True if accuracy is no worse and the loss is lower, or if accuracy is higher by over one standard error."""
        before = baseline["validation_accuracy"]
        gain = record["validation_accuracy"] - before
        loss_improves = gain >= 0 and record["validation_loss"] < baseline["validation_loss"]
        return loss_improves or gain > math.sqrt(before * (1 - before) / baseline["validation_samples"])

    def is_perfect(self, record: Record) -> bool:
        return record["validation_accuracy"] == 1

    def baseline_warning(self, scores: Record, labels: Labels) -> str | None:
        counts = np.bincount(labels)
        if np.count_nonzero(counts) < 2 or scores["accuracy"] > counts.max() / len(labels):
            return None
        return (
            f"the model is no better than always predicting {self.names[counts.argmax()]!r}, which scores "
            f"{counts.max() / len(labels):.1%}; check the labels, or train on more images or for longer"
        )

    def format_main_score(self, scores: Record) -> str:
        interval = f"95% interval {scores['accuracy_low']:.1%} to {scores['accuracy_high']:.1%}"
        return f"accuracy {scores['accuracy']:.2%} ({interval})"

    def format_other_scores(self, scores: Record) -> str:
        top = f", top-5 accuracy {share:.1%}" if (share := scores.get("top5_accuracy")) is not None else ""
        return (
            f"macro F1 {scores['macro_f1']:.3f}{top}, loss {scores['loss']:.4f}; "
            f"always predicting the most common class scores {scores['baseline_accuracy']:.1%}"
        )


TASKS: dict[str, Callable[[Sequence[str]], Task]] = {"single-label": SingleLabel}


def _correct(logits: Tensor, target: Any) -> Tensor:
    """Return whether each prediction is right. A mixup or CutMix image counts as the class with the larger weight."""
    return logits.argmax(-1) == (target if isinstance(target, Tensor) else target[0].where(target[2] >= 0.5, target[1]))
