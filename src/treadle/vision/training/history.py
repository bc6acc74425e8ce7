"""What an image run keeps besides the engine's `LoopState`: its baseline, its lowest loss and its target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from treadle.engine.fitting import LoopState
from treadle.vision.options.recipe import Recipe
from treadle.vision.scoring.metrics import Metric
from treadle.vision.scoring.records import Record

_SWEEP_WIDTH = 0.0008


@dataclass
class History(LoopState):
    on_target: Record = field(default_factory=dict)
    baseline: Record = field(default_factory=dict)
    """The linear probe's scores, which an epoch must beat to count as the best."""
    least_loss: float | None = None

    @classmethod
    def from_stored(cls, stored: Record) -> "History":
        if "accuracy_sum" in (fields := dict(stored)):  # A checkpoint of format 1.
            fields["metric_sums"] = {"accuracy": fields.pop("accuracy_sum")}
        return cls(**fields)

    def rank(self, record: Record, metric: Metric, *, selects_best: bool) -> None:
        """Update `best`. A new lowest loss also resets `--patience`. For a test set, `best` is just the latest."""
        lower = self.least_loss is None or record["validation_loss"] < self.least_loss
        self.least_loss = record["validation_loss"] if lower else self.least_loss
        eligible = not (selects_best and self.baseline) or metric.beats(record, self.baseline)
        self.compete(
            record, metric.sort_key if selects_best else itemgetter("updates"), eligible=eligible, improved=lower
        )

    def check_target(self, record: Record, target: float | None) -> None:
        if not self.on_target and target is not None and record["validation_accuracy"] >= target:
            self.on_target = record

    def summary(self, recipe: Recipe, metric_keys: Sequence[str]) -> Record:
        summary = {
            **{f"best_{key}": self.best.get(key) for key in metric_keys},
            "best_epoch": self.best.get("epoch"),
            "time_to_train": self.seconds,
            "compile_seconds": self.compile_seconds,
        }
        if recipe.target_accuracy is not None:
            summary["target_accuracy"] = recipe.target_accuracy
            summary["epoch_to_target"] = self.on_target.get("epoch")
            summary["time_to_target"] = self.on_target.get("seconds")
            if recipe.sweep and (closest := self.on_target or self.best):
                gap = min(closest["validation_accuracy"] - recipe.target_accuracy, 0)
                summary["sweep_score"] = math.exp(-(gap**2) / _SWEEP_WIDTH) / (closest["epoch"] or 1)
        return summary
