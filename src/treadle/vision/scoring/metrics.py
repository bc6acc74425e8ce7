"""`Metric`: how a score is shown, and how it decides between two models."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from treadle.vision.scoring.intervals import Z
from treadle.vision.scoring.records import Record

percent = "{:.1%}".format
decimals = "{:.3f}".format


def number(value: float, digits: int = 4) -> str:
    """Format a quantity in the user's units, without an exponent unless it is tiny or huge."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


@dataclass(frozen=True)
class Metric:
    key: str
    """Its key in `Scores.summary()`. An interval, if it has one, is under `KEY_low` and `KEY_high`."""
    title: str
    format: Callable[[float], str]
    is_error: bool = False
    """True if lower is better and 0 is perfect. Otherwise higher is better, and 1 is perfect."""

    @property
    def validation_key(self) -> str:
        return f"validation_{self.key}"

    def text(self, value: float | None) -> str:
        return "undefined" if value is None else self.format(value)

    def interval_text(self, scores: Record) -> str | None:
        low, high = scores.get(f"{self.key}_low"), scores.get(f"{self.key}_high")
        return None if low is None or high is None else f"{self.format(low)} to {self.format(high)}"

    def describe(self, scores: Record) -> str:
        """Return the score's name and value, with its confidence interval."""
        value = f"{scores[self.key]:.2%}" if self.format is percent else self.text(scores[self.key])
        interval = self.interval_text(scores)
        return f"{self.title} {value}" + (f" (95% interval {interval})" if interval else "")

    def sort_key(self, record: Record) -> tuple[float, ...]:
        """Return a sort key for validation records. Higher is better."""
        return self._merit(record), -record["validation_loss"]

    def beats(self, record: Record, baseline: Record) -> bool:
        """True if the score is no worse and the loss is lower, or if the score is better by over one standard error."""
        now, before = self._merit(record), self._merit(baseline)
        low, high = (baseline.get(f"{self.validation_key}_{end}") for end in ("low", "high"))
        standard_error = math.inf if low is None or high is None else (high - low) / (2 * Z)
        loss_improves = now >= before and record["validation_loss"] < baseline["validation_loss"]
        return loss_improves or now > before + standard_error

    def is_perfect(self, record: Record) -> bool:
        return record[self.validation_key] == (0 if self.is_error else 1)

    def _merit(self, record: Record) -> float:
        value = record[self.validation_key]
        return -math.inf if value is None else -value if self.is_error else value


METRICS = {
    metric.key: metric
    for metric in (
        Metric("accuracy", "accuracy", percent),
        Metric("balanced_accuracy", "balanced accuracy", percent),
        Metric("top5_accuracy", "top-5 accuracy", percent),
        Metric("macro_f1", "macro F1", decimals),
        Metric("micro_f1", "micro F1", decimals),
        Metric("average_precision", "mean average precision", decimals),
        Metric("exact_match", "exact match", percent),
        Metric("mae", "mean absolute error", number, is_error=True),
        Metric("rmse", "RMSE", number, is_error=True),
        Metric("r2", "R²", decimals),
    )
}


def by_name(name: str) -> Metric:
    """Return the metric that `--metric` names."""
    return METRICS[name.replace("-", "_")]
