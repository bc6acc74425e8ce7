"""What a run has measured so far. Checkpoints hold it, so that a resumed run logs and reports the same."""

import math
from dataclasses import dataclass, field
from typing import Any

from treadle.vision.recipe import Recipe

Record = dict[str, Any]
"""A line of metrics.jsonl."""

_SWEEP_WIDTH = 0.0008


@dataclass
class History:
    loss_sum: float = 0.0
    accuracy_sum: float = 0.0
    updates: int = 0
    """In the log period that is open."""
    size: int = 0
    """Of metrics.jsonl, in bytes."""
    seconds: float = 0.0
    compile_seconds: float | None = None
    latest: Record = field(default_factory=dict)
    best: Record = field(default_factory=dict)
    on_target: Record = field(default_factory=dict)

    def means(self) -> Record:
        return {"loss": self.loss_sum / self.updates, "training_accuracy": self.accuracy_sum / self.updates}

    def close_period(self, record: Record, target: float | None) -> None:
        self.loss_sum, self.accuracy_sum, self.updates, self.latest = 0.0, 0.0, 0, record
        if "validation_accuracy" in record:
            if not self.best or _merit(record) > _merit(self.best):
                self.best = record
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
                shortfall = min(closest["validation_accuracy"] - recipe.target_accuracy, 0)
                summary["sweep_score"] = math.exp(-(shortfall**2) / _SWEEP_WIDTH) / closest["epoch"]
        return summary


def _merit(record: Record) -> tuple[float, float]:
    return record["validation_accuracy"], -record["validation_loss"]
