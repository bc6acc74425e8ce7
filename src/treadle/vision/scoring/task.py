"""`Task`: what a model's outputs mean. It keeps the epoch loop, the linear probe and the commands task-agnostic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray
from torch import Tensor

from treadle.vision.data.dataset import Labels
from treadle.vision.scoring.class_weights import UNWEIGHTED, Balance
from treadle.vision.scoring.metrics import METRICS, Metric
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Cell, Scores


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """The data has *labels*, which `encode` turns into the *targets* of the loss. The model gives *outputs*."""

    names: Sequence[str]
    """A name for each of the model's outputs."""

    curvature: ClassVar[float]
    """An upper bound on the loss's second derivative in the outputs. It sets the linear probe's step size."""
    score_names: ClassVar[tuple[str, ...]]
    """The keys of `Scores.summary`, without `samples`. The first is the task's usual main score."""
    output_name: ClassVar[str] = "probabilities"
    """The name of an exported model's output."""

    @property
    def default_metric(self) -> Metric:
        return METRICS[self.score_names[0]]

    @property
    def training_metrics(self) -> Mapping[str, Callable[[Tensor, Any], Tensor]]:
        """What is logged of each micro-batch besides the loss."""
        return {}

    def encode(self, labels: Labels) -> NDArray[Any]:
        return labels

    def loss(self, outputs: Tensor, target: Any, smoothing: float, balance: Balance) -> Tensor:
        """Return a micro-batch's training loss. With mixup or CutMix, `target` is (targets, other targets, weight)."""
        if isinstance(target, Tensor):
            return self.losses(outputs, target, smoothing, balance)
        first, second = (self.losses(outputs, each, smoothing, balance) for each in target[:2])
        return target[2] * first + (1 - target[2]) * second

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor, smoothing: float = 0, balance: Balance = UNWEIGHTED) -> Tensor:
        """Return a loss for each image."""

    @abstractmethod
    def activation(self, outputs: Tensor) -> Tensor:
        """Map outputs to what `predict` and an exported model return."""

    @abstractmethod
    def scores(self) -> Scores:
        """Return an empty `Scores` accumulator."""

    @abstractmethod
    def prediction(self, activated: Sequence[float]) -> Any:
        """Return a dataclass. It is the Python API's result, and its fields are those of `predict --format jsonl`."""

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
