"""What a model is trained to answer. The training loop and the linear probe know targets only through a task."""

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
    """By class name, in the model's order."""


class Task(ABC):
    curvature: float
    """A bound on the second derivative of the loss by the outputs. It sets the linear probe's step."""
    score_names: tuple[str, ...]
    metrics: Mapping[str, Callable[[Tensor, Any], Tensor]]
    """What training logs besides the loss."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        """Of the model's outputs."""

    @abstractmethod
    def loss(self, outputs: Tensor, target: Any, smoothing: float) -> Tensor:
        """Return the training loss of a micro-batch, whose images may be mixed."""

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return a loss for each image."""

    @abstractmethod
    def activation(self, outputs: Tensor) -> Tensor:
        """Return what `predict` and an exported model give."""

    @abstractmethod
    def prediction(self, activated: Sequence[float]) -> Any: ...

    @abstractmethod
    def strata(self, labels: Labels) -> Labels:
        """Return a group for each image. Samples and folds take from every group."""

    @abstractmethod
    def scores(self) -> Scores:
        """Return empty scores, to add outputs to."""

    @abstractmethod
    def merit(self, record: Record) -> tuple[float, ...]:
        """Order validation records: the larger is the better."""

    @abstractmethod
    def wins(self, record: Record, baseline: Record) -> bool:
        """Whether a model is better than another on the same images by more than luck would make it."""

    @abstractmethod
    def is_perfect(self, record: Record) -> bool: ...

    @abstractmethod
    def shortfall(self, scores: Record, labels: Labels) -> str | None:
        """Return a sentence if the model does no better on images with these labels than a constant answer."""

    @abstractmethod
    def headline(self, scores: Record) -> str:
        """Return the leading score with its name and its interval."""

    @abstractmethod
    def context(self, scores: Record) -> str:
        """Return the other scores, and that of a constant answer."""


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
        own, partner = (
            F.cross_entropy(outputs, labels, reduction="none", label_smoothing=smoothing) for labels in target[:2]
        )
        return target[2] * own + (1 - target[2]) * partner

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

    def merit(self, record: Record) -> tuple[float, ...]:
        return record["validation_accuracy"], -record["validation_loss"]

    def wins(self, record: Record, baseline: Record) -> bool:
        """A gain in accuracy counts if the loss agrees, or if it is more than a standard error."""
        before = baseline["validation_accuracy"]
        gain = record["validation_accuracy"] - before
        agrees = gain >= 0 and record["validation_loss"] < baseline["validation_loss"]
        return agrees or gain > math.sqrt(before * (1 - before) / baseline["validation_samples"])

    def is_perfect(self, record: Record) -> bool:
        return record["validation_accuracy"] == 1

    def shortfall(self, scores: Record, labels: Labels) -> str | None:
        counts = np.bincount(labels)
        if np.count_nonzero(counts) < 2 or scores["accuracy"] > counts.max() / len(labels):
            return None
        return (
            f"the model is no better than always answering {self.names[counts.argmax()]!r}, which scores "
            f"{counts.max() / len(labels):.1%}; check the labels, or train on more images or for longer"
        )

    def headline(self, scores: Record) -> str:
        interval = f"95% interval {scores['accuracy_low']:.1%} to {scores['accuracy_high']:.1%}"
        return f"accuracy {scores['accuracy']:.2%} ({interval})"

    def context(self, scores: Record) -> str:
        top = f", top-5 accuracy {share:.1%}" if (share := scores.get("top5_accuracy")) is not None else ""
        return (
            f"macro F1 {scores['macro_f1']:.3f}{top}, loss {scores['loss']:.4f}; "
            f"guessing the commonest class scores {scores['baseline_accuracy']:.1%}"
        )


TASKS: dict[str, Callable[[Sequence[str]], Task]] = {"single-label": SingleLabel}


def _correct(logits: Tensor, target: Any) -> Tensor:
    """A mixed image counts as the class that has more of it."""
    return logits.argmax(-1) == (target if isinstance(target, Tensor) else target[0].where(target[2] >= 0.5, target[1]))
