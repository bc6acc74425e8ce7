"""`Scores`: a model's results on labelled images, overall, for each class or target, and for each image."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Labels
from treadle.vision.data.loading.reader import InputSource
from treadle.vision.scoring.calibration import Reliability
from treadle.vision.scoring.records import Floats as Floats
from treadle.vision.scoring.records import Record

MISTAKES_KEPT = 48

Cell = str | float | Decimal
"""A cell of a CSV file: the user's text, a computed number, or one of the user's numbers with all its digits."""


class Column(NamedTuple):
    """A column of the table of `Scores.by_class`."""

    key: str
    title: str
    format: Callable[[Any], str] | None = None
    """None for a column of text."""

    def text(self, row: Record) -> str:
        return "" if row[self.key] is None else (self.format or str)(row[self.key])


class Scores(ABC):
    """Accumulates batches of outputs. Finish calling `add` before reading any result, since results are cached."""

    columns: Sequence[Column]

    def __init__(self) -> None:
        self._parts: list[Sequence[NDArray[Any]]] = []

    def add(self, outputs: Floats, labels: Labels) -> Self:
        with np.errstate(all="ignore"):  # A diverged model's outputs give a loss of NaN, which the caller reports.
            self._parts.append(self._per_image(outputs.astype(np.float64), labels))
        return self

    @cached_property
    def _arrays(self) -> list[NDArray[Any]]:
        return [*map(np.concatenate, zip(*self._parts, strict=True))]

    @property
    def true(self) -> NDArray[Any]:
        """Each image's class number, row of booleans or row of targets."""
        return self._arrays[0]

    @property
    def predicted(self) -> NDArray[Any]:
        """Each image's prediction, in the form of `true`."""
        return self._arrays[1]

    @abstractmethod
    def _per_image(self, outputs: Floats, labels: Labels) -> Sequence[NDArray[Any]]:
        """Return what is kept of a batch of float64 outputs, as arrays with an entry for each image."""

    @abstractmethod
    def summary(self) -> Record:
        """Return the overall scores, with `loss` and `samples`."""

    @abstractmethod
    def by_class(self) -> list[Record]:
        """Return a row for each class, label or target. A score that is undefined is None."""

    @abstractmethod
    def weakest_first(self) -> list[Record]:
        """Return the rows of `by_class` that have scores, in the report's order."""

    @abstractmethod
    def mistakes(self) -> list[int]:
        """Return the indices of the worst predictions, the worst first."""

    @abstractmethod
    def describe(self, index: int) -> tuple[str, str]:
        """Return an image's label and its prediction, for a caption."""

    @abstractmethod
    def worst_output(self, index: int) -> int:
        """Return the class, label or target that an image's heat map should explain."""

    def reliability(self) -> Reliability | None:
        """Return the probabilities with their outcomes, or None if the task has no probabilities."""
        return None

    @abstractmethod
    def table(self) -> tuple[list[str], Iterator[list[Cell]]]:
        """Return the header of `evaluate --format csv`, and a row for each image. Neither has the path."""

    @abstractmethod
    def warning(self) -> str | None:
        """Return a warning if the model does no better than a constant prediction."""


@dataclass(frozen=True)
class ScoredSet:
    """The scores of one set, with a reader for its images."""

    name: str
    """`train`, `validation`, `test` or `cross_validation`."""
    description: str
    scores: Scores
    reader: InputSource

    def record(self, names: tuple[str, ...], prefix: str) -> Record:
        values = dict.fromkeys(names) | self.scores.summary() | {"images": self.description}
        values |= reliability.record() if (reliability := self.scores.reliability()) else {}
        return {f"{prefix}_{key}": value for key, value in values.items()}


def worst(losses: NDArray[np.float64], wrong: NDArray[np.bool_]) -> list[int]:
    """Return the indices of the wrong predictions that have the highest losses."""
    rows = np.flatnonzero(wrong)
    return rows[np.argsort(-losses[rows], kind="stable")[:MISTAKES_KEPT]].tolist()


def retrieval_scores(samples: int, predicted: int, correct: int) -> Record:
    """Return one class's or label's count, precision, recall and F1."""
    return {
        "samples": samples,
        "precision": correct / predicted if predicted else None,
        "recall": correct / samples if samples else None,
        "f1": 2 * correct / (samples + predicted) if samples + predicted else None,
    }


def no_better_than(baseline: str) -> str:
    return f"the model is no better than {baseline}; check the labels, or train on more images or for longer"
