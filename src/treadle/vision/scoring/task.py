"""`Task`: what a model's outputs mean. It keeps the epoch loop, the linear probe and the commands task-agnostic."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Labels
from treadle.vision.scoring.metrics import METRICS, Metric
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Cell, Floats, Scores


@dataclass(frozen=True, kw_only=True)
class BasePrediction:
    unfamiliar: bool | None = None
    """Whether the image is unlike those that the model was trained on. None if the model cannot tell."""
    unfamiliarity: float | None = None
    """The score behind `unfamiliar`, which is true above 1."""


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """The data has *labels*, which `encode` turns into the *targets* of the loss. The model gives *outputs*.

    Everything here is NumPy, so that an ONNX file runs without torch. The torch losses are in `training/losses.py`.
    """

    names: Sequence[str]
    """A name for each of the model's outputs."""
    temperature: float = field(default=1, kw_only=True)
    """Logits are divided by this, which calibrates their probabilities."""

    score_names: ClassVar[tuple[str, ...]]
    """The keys of `Scores.summary`, without `samples`. The first is the task's usual main score."""
    training_metrics: ClassVar[tuple[str, ...]] = ()
    """The scores that are logged of each micro-batch besides the loss."""
    output_name: ClassVar[str] = "probabilities"
    """The name of an exported model's output."""

    @property
    def default_metric(self) -> Metric:
        return METRICS[self.score_names[0]]

    def encode(self, labels: Labels) -> NDArray[Any]:
        return labels

    @abstractmethod
    def activation(self, outputs: Floats) -> Floats:
        """Map outputs to what `predict` and an exported model return, in the same dtype."""

    @abstractmethod
    def inverse_activation(self, activated: Floats) -> Floats:
        """Return finite float64 outputs whose activation is `activated`, to score a file that returns only that."""

    @abstractmethod
    def scores(self) -> Scores:
        """Return an empty `Scores` accumulator."""

    @abstractmethod
    def prediction(self, activated: Sequence[float]) -> BasePrediction:
        """Return the Python API's result. Its fields are those of `predict --format jsonl`."""

    def confidence(self, activated: Floats) -> Floats:
        """Return, for each row, the probability that the whole prediction is right."""
        raise NotImplementedError

    def margin(self, activated: Floats) -> Floats:
        """Return, for each row, how far the prediction is from changing. It is 0 for all if that has no meaning."""
        return np.zeros(len(activated))

    @abstractmethod
    def csv_header(self) -> list[str]:
        """Return the columns of `predict --format csv`, after the path."""

    @abstractmethod
    def csv_row(self, activated: Sequence[float]) -> list[Cell]: ...

    @abstractmethod
    def table_columns(self) -> dict[str, Sequence[str]]:
        """Return the headings of `predict`'s table after the path, each with texts that its width must allow for."""

    @abstractmethod
    def table_row(self, activated: Sequence[float]) -> list[str]: ...

    @abstractmethod
    def format_baseline(self, scores: Record) -> str:
        """Return the scores of a constant prediction, as text."""

    def shown_metrics(self, scores: Record, main: Metric) -> list[Metric]:
        """Return the metrics that have a value in `scores`, with `main` first."""
        known = (METRICS[name] for name in self.score_names if name in METRICS and scores.get(name) is not None)
        return [main, *(metric for metric in known if metric is not main)]

    def format_other_scores(self, scores: Record, main: Metric) -> str:
        others = (f"{each.title} {each.format(scores[each.key])}" for each in self.shown_metrics(scores, main)[1:])
        return f"{', '.join(others)}, loss {scores['loss']:.4f}; {self.format_baseline(scores)}"
