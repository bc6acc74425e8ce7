"""The metrics of a run so far. They are saved in checkpoints, so a resumed run logs and decides the same."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.engine.reporting import Record


@dataclass
class Means:
    """The mean training loss and metrics of some updates."""

    loss_sum: float = 0.0
    metric_sums: dict[str, float] = field(default_factory=dict)
    updates: float = 0
    """A short update counts in proportion to its micro-batches."""

    def add(self, values: Mapping[str, Sequence[float]], per_update: int) -> None:
        """Add one update's values, one for each micro-batch. A full update has `per_update` of them.

        "samples", if it is given, is each micro-batch's size as a fraction of the plan's.
        """
        weights = values.get("samples") or [1] * len(values["loss"])
        self.updates += 1 if sum(weights) == per_update else sum(weights) / per_update
        for name, row in values.items():
            mean = sum(map(operator.mul, row, weights)) / per_update
            if name == "loss":
                self.loss_sum += mean
            elif name != "samples":
                self.metric_sums[name] = self.metric_sums.get(name, 0) + mean

    def means(self) -> Record:
        metrics = {f"training_{name}": total / self.updates for name, total in self.metric_sums.items()}
        return {"loss": self.loss_sum / self.updates if self.updates else math.nan, **metrics}

    def reset(self) -> None:
        self.loss_sum, self.metric_sums, self.updates = 0.0, {}, 0


@dataclass
class LoopState(Means):
    """The means of the current log period, and the best record. Checkpoints store the field names, so keep them."""

    size: int = 0
    """The size of metrics.jsonl in bytes."""
    seconds: float = 0.0
    compile_seconds: float | None = None
    latest: Record = field(default_factory=dict)
    best: Record = field(default_factory=dict)
    stale: int = 0
    """Epochs in a row without improvement. Early stopping's patience limits it."""

    def compete(
        self, record: Record, sort_key: Callable[[Record], Any], *, eligible: bool, improved: bool = False
    ) -> None:
        """Make an eligible record the best if its key is higher. `improved` resets the patience even if it is not."""
        if eligible and (not self.best or sort_key(record) > sort_key(self.best)):
            self.best = record
        self.stale = 0 if improved or self.best is record else self.stale + 1


@dataclass(frozen=True)
class History(Mapping[str, list[Any]]):
    """What `Trainer.fit` returns. As a mapping, it gives each name's value in every epoch: `history["loss"]`."""

    epochs: list[Record]
    """A record for each epoch, including those before a resume."""
    best: Record | None
    """The record with the best monitored score, or None if no score was finite."""
    stopped_early: bool

    def __getitem__(self, name: str) -> list[Any]:
        if not any(name in record for record in self.epochs):
            raise KeyError(name)
        return [record.get(name) for record in self.epochs]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for record in self.epochs for name in record))

    def __len__(self) -> int:
        return len({name for record in self.epochs for name in record})
