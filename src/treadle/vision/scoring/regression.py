"""The regression task: a Huber loss on standardised targets, scored by mean absolute error, RMSE and R²."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Labels
from treadle.vision.scoring import intervals
from treadle.vision.scoring.metrics import METRICS, decimals, number
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Cell, Column, Floats, Scores, no_better_than, worst
from treadle.vision.scoring.task import BasePrediction, Task

HUBER_DELTA = 0.1
"""The error, in standard deviations of the target, above which the loss grows linearly."""
_DIGITS = 6
_MAX_GRADE = 20


@dataclass(frozen=True)
class RegressionPrediction(BasePrediction):
    value: float | list[float]
    """The predicted number, or a list of them if the model has several targets."""
    values: dict[str, float]
    """The same by target name."""


@dataclass(frozen=True, eq=False)
class Regression(Task):
    """Each image has a number for each target. The model's outputs are in standard deviations from the mean."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    graded: tuple[bool, ...] = ()
    """Whether each target is a grade: one of a few whole numbers."""

    score_names = ("mae", "mae_low", "mae_high", "baseline_mae", "rmse", "baseline_rmse", "r2", "baseline_r2", "loss")
    output_name = "values"
    training_metrics = ("mae",)

    def encode(self, labels: Labels) -> NDArray[np.float64]:
        return (labels - self.mean) / self.std

    @np.errstate(invalid="ignore")
    def activation(self, outputs: Floats) -> Floats:
        """A grade's prediction is drawn towards the nearest whole number, by a smooth map that keeps the order.

        The best prediction of a grade is a staircase in the image's features, which a linear head cannot give.
        """
        return self._pulled(outputs.astype(np.float64) * self.std + self.mean).astype(outputs.dtype)

    def inverse_activation(self, activated: Floats) -> Floats:
        values = activated.astype(np.float64)
        if any(self.graded):  # Bisect: the map rises, and moves a value by at most `pull`.
            for step in np.outer(0.5 ** np.arange(1, 40), self.pull):
                values += step * np.sign(activated - self._pulled(values))
        return self.encode(values)

    def _pulled(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return values - np.sin(math.tau * values) * self.pull if any(self.graded) else values

    @property
    def pull(self) -> list[float]:
        """The amplitude of the sine in `activation`, for each target. It makes the map flat at whole numbers."""
        return [graded / math.tau for graded in self.graded]

    def scores(self) -> "RegressionScores":
        return RegressionScores(self)

    def prediction(self, activated: Sequence[float]) -> RegressionPrediction:
        value = activated[0] if len(activated) == 1 else [*activated]
        return RegressionPrediction(value, dict(zip(self.names, activated, strict=True)))

    def csv_header(self) -> list[str]:
        return _for_each_target("prediction", self.names)

    def csv_row(self, activated: Sequence[float]) -> list[Cell]:
        return [*activated]

    def table_columns(self) -> dict[str, Sequence[str]]:
        return dict.fromkeys(self.names, (number(-1.23456e-5, _DIGITS),))

    def table_row(self, activated: Sequence[float]) -> list[str]:
        return [number(value, _DIGITS) for value in activated]

    def format_baseline(self, scores: Record) -> str:
        mae, rmse, r2 = (METRICS[key].text(scores[f"baseline_{key}"]) for key in ("mae", "rmse", "r2"))
        return f"always predicting the median scores a mean absolute error of {mae}, RMSE {rmse} and R² {r2}"


class RegressionScores(Scores):
    """An overall score is the plain mean of the targets' scores."""

    columns = (
        Column("target", "target"),
        Column("mae", "mean absolute error", number),
        Column("rmse", "RMSE", number),
        Column("r2", "R²", decimals),
        Column("baseline_mae", "the median's error", number),
        Column("baseline_rmse", "its RMSE", number),
        Column("baseline_r2", "its R²", decimals),
    )

    def __init__(self, task: Regression) -> None:
        super().__init__()
        self._task = task

    def _per_image(self, outputs: Floats, labels: Labels) -> list[NDArray[Any]]:
        errors = np.abs(outputs - self._task.encode(labels))
        losses = np.where(errors < HUBER_DELTA, errors**2 / 2, HUBER_DELTA * (errors - HUBER_DELTA / 2)).sum(1)
        # Rounded to float32, so that these are the numbers that `predict` gives.
        return [labels, self._task.activation(outputs).astype(np.float32).astype(np.float64), losses]

    def summary(self) -> Record:
        rows, count = self.by_class(), len(self.true)
        columns = {column.key: [row[column.key] for row in rows] for column in self.columns[1:]}
        means = {key: None if None in values else float(np.mean(values)) for key, values in columns.items()}
        low, high = intervals.of_mean(np.abs(self.predicted - self.true).mean(1))
        return means | {"mae_low": low, "mae_high": high, "loss": math.fsum(self._arrays[2]) / count, "samples": count}

    def by_class(self) -> list[Record]:
        return [
            {"target": name, "samples": len(true), **_errors(true, predicted)}
            | {f"baseline_{key}": value for key, value in _errors(true, np.median(true)).items()}
            for name, true, predicted in zip(self._task.names, self.true.T, self.predicted.T, strict=True)
        ]

    def weakest_first(self) -> list[Record]:
        return sorted(self.by_class(), key=lambda row: row["r2"] or 0)

    def mistakes(self) -> list[int]:
        return worst(self._arrays[2], (self.true != self.predicted).any(1))

    def describe(self, index: int) -> tuple[str, str]:
        pairs = zip(self._task.names, self.true[index], strict=True)
        label = ", ".join(f"{name} {number(value, _DIGITS)}" for name, value in pairs)
        return label, ", ".join(map(number, self.predicted[index]))

    def worst_output(self, index: int) -> int:
        return int((np.abs(self.true[index] - self.predicted[index]) / self._task.std).argmax())

    def table(self) -> tuple[list[str], Iterator[list[Cell]]]:
        header = [*_for_each_target("label", self._task.names), *self._task.csv_header(), "loss"]
        return header, (
            [*(Decimal(f"{value:.15g}") for value in true), *predicted, loss]
            for true, predicted, loss in zip(*self._arrays, strict=True)
        )

    def warning(self) -> str | None:
        for row in self.by_class():
            if row["mae"] >= row["baseline_mae"] > 0 and row["r2"] <= 0:
                baseline = f"always predicting the median of {row['target']!r}"
                return no_better_than(f"{baseline}, whose mean absolute error is {number(row['baseline_mae'])}")
        return None


def find_grades(labels: Labels) -> NDArray[np.bool_]:
    """Return whether each target has only small whole numbers, some of them neighbours."""
    has_neighbours = [(np.diff(np.unique(column)) == 1).any() for column in labels.T]
    return ((labels == labels.round()) & (np.abs(labels) <= _MAX_GRADE)).all(0) & np.array(has_neighbours)


def _errors(true: NDArray[np.float64], predicted: Any) -> Record:
    """R² needs two images. For a constant target it is 1 if the prediction is exact, and otherwise 0."""
    squared, is_constant = float(np.mean((predicted - true) ** 2)), (true == true[0]).all()
    r2 = None if len(true) < 2 else float(not squared) if is_constant else float(1 - squared / true.var())
    return {"mae": float(np.abs(predicted - true).mean()), "rmse": math.sqrt(squared), "r2": r2}


def _for_each_target(heading: str, names: Sequence[str]) -> list[str]:
    return [heading] if len(names) == 1 else [f"{heading}({name})" for name in names]
