"""A run's metrics so far. They are saved in checkpoints, so a resumed run logs and reports the same values."""

import math
from dataclasses import dataclass, field

from treadle.vision.options.recipe import Recipe
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.task import Task

_SWEEP_WIDTH = 0.0008


@dataclass
class History:
    loss_sum: float = 0.0
    metric_sums: dict[str, float] = field(default_factory=dict)
    updates: int = 0
    """The number of updates in the current log period."""
    size: int = 0
    """The size of metrics.jsonl in bytes."""
    seconds: float = 0.0
    compile_seconds: float | None = None
    latest: Record = field(default_factory=dict)
    best: Record = field(default_factory=dict)
    on_target: Record = field(default_factory=dict)
    baseline: Record = field(default_factory=dict)
    """The linear probe's scores, which an epoch must beat to count as the best."""
    least_loss: float | None = None
    stale: int = 0
    """Validations in a row with neither a new best model nor a new lowest loss. `--patience` limits it."""

    @classmethod
    def from_stored(cls, stored: Record) -> "History":
        if "accuracy_sum" in (fields := dict(stored)):  # A checkpoint of format 1.
            fields["metric_sums"] = {"accuracy": fields.pop("accuracy_sum")}
        return cls(**fields)

    def means(self) -> Record:
        metrics = {f"training_{name}": total / self.updates for name, total in self.metric_sums.items()}
        return {"loss": self.loss_sum / self.updates, **metrics}

    def close_period(self, record: Record, task: Task, target: float | None, *, selects_best: bool) -> None:
        """End a log period, and update `best`. Without `selects_best` (for a test set), `best` is just the latest."""
        self.loss_sum, self.metric_sums, self.updates, self.latest = 0.0, {}, 0, record
        if "validation_loss" not in record:
            return
        beats_baseline = not self.baseline or task.beats(record, self.baseline)
        if not selects_best or (beats_baseline and (not self.best or task.sort_key(record) > task.sort_key(self.best))):
            self.best = record
        lower = self.least_loss is None or record["validation_loss"] < self.least_loss
        self.least_loss = record["validation_loss"] if lower else self.least_loss
        self.stale = 0 if lower or self.best is record else self.stale + 1
        self.check_target(record, target)

    def check_target(self, record: Record, target: float | None) -> None:
        if not self.on_target and target is not None and record["validation_accuracy"] >= target:
            self.on_target = record

    def summary(self, recipe: Recipe) -> Record:
        summary = {
            "best_validation_accuracy": self.best.get("validation_accuracy"),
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
