"""The arguments of `Trainer.fit`, checked before anything is trained or written."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import FunctionType
from typing import Any

from treadle.engine.data import length_of
from treadle.engine.reporting import Record, is_installed
from treadle.errors import DimensionError, InputError, did_you_mean, join_or

_LOGGERS = "csv", "tensorboard", "wandb"
_WORDS = {
    "min": {"loss", "error", "mae", "mse", "rmse", "nll", "perplexity"},
    "max": {"accuracy", "acc", "auc", "auroc", "f1", "precision", "recall", "iou", "dice", "r2"},
}


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """`Trainer.fit` describes the fields."""

    batches: Any
    epochs: int
    validation: Any
    monitor: str | None
    mode: str | None
    patience: int | None
    restore_best: bool | None
    weight_averaging: float
    directory: str | os.PathLike[str] | None
    resume: bool | str
    checkpoint_every: int | None
    log_every: int | None
    loggers: Sequence[str]
    on_epoch: Callable[[Record], object] | None
    progress: bool

    def __post_init__(self) -> None:
        for name in ("epochs", "patience", "checkpoint_every", "log_every"):
            value = getattr(self, name)
            is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
            if not is_count and (value is not None or name == "epochs"):
                raise DimensionError(f"{name}={value!r} is not valid; use a whole number, 1 or more")
        self._check_data("batches", self.batches)
        if self.validation is not None:
            self._check_data("validation", self.validation)
        if not (isinstance(decay := self.weight_averaging, Real) and 0 <= decay < 1):
            raise InputError(f"weight_averaging={decay!r} is not valid; use a decay below 1, such as 0.999, or 0")
        for name, choices in (("mode", (None, "min", "max")), ("resume", (False, True, "inexact"))):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name}={value!r} is not supported; use {join_or(map(repr, choices))}")
        if not isinstance(self.monitor, str | None):
            raise TypeError(f"monitor must be a name, such as 'validation_loss', but is {self.monitor!r}")
        if self.on_epoch is not None and not callable(self.on_epoch):
            raise TypeError(f"on_epoch must be a function of an epoch's record, but is {self.on_epoch!r}")
        if self.monitored.startswith("validation_") and self.validation is None:
            raise InputError(f"monitor={self.monitor!r} needs data to validate on; pass `validation=`")
        object.__setattr__(self, "loggers", [self.loggers] if isinstance(self.loggers, str) else list(self.loggers))
        for logger in self.loggers:
            if logger not in _LOGGERS:
                raise InputError(f"there is no logger {logger!r}; use {join_or(map(repr, _LOGGERS))}")
            if not is_installed(logger):
                raise InputError(f"the logger {logger!r} is not installed; run `pip install {logger}`")
        for name in ("resume", "checkpoint_every", "loggers"):
            if getattr(self, name) and self.directory is None:
                raise InputError(f"{name}={getattr(self, name)!r} needs a folder for the run; pass `directory=`")

    @property
    def monitored(self) -> str:
        return self.monitor or ("loss" if self.validation is None else "validation_loss")

    @property
    def restores_best(self) -> bool:
        return self.patience is not None if self.restore_best is None else self.restore_best

    def direction(self) -> str:
        """Return "min" or "max". Without `mode`, the monitored name must leave no doubt."""
        words = set(re.split(r"[^a-z0-9]", self.monitored.lower()))
        modes = [self.mode] if self.mode else [mode for mode, known in _WORDS.items() if words & known]
        if len(modes) != 1:
            raise InputError(f"is a lower or a higher {self.monitored} better? Pass mode='min' or mode='max'")
        return modes[0]

    def record_of(self, scores: Record) -> Record:
        """Return the scores of `evaluate` under the names that an epoch's record would give them."""
        record = {name if name == "loss" else f"training_{name}": x for name, x in scores.items() if name != "samples"}
        validates = self.validation is not None
        return record | {f"validation_{name}": x for name, x in scores.items() if validates} | {"grad_norm": 0.0}

    def check_monitor(self, record: Record) -> None:
        name, known = self.monitored, [name for name, value in record.items() if isinstance(value, int | float)]
        if name not in known:
            problem = "a single number" if name in record else "a score of this run"
            raise InputError(f"monitor={name!r} is not {problem}; use {join_or(known)}{did_you_mean(name, known)}")

    def _check_data(self, name: str, data: Any) -> None:
        kind = type(data)
        if not (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")):
            raise TypeError(f"{name} must be a list, DataLoader or other iterable of batches, but is a {kind.__name__}")
        if length_of(data) == 0:
            raise DimensionError(f"{name} is empty")
        if kind in (list, tuple) and hasattr(data[0], "shape"):
            raise InputError(f"{name} must hold batches, but holds an array; for one batch, pass [(inputs, target)]")
        # An iterator class of the user's may rewind in `__iter__`. If it does not, its second epoch is found empty.
        method = getattr(kind, "__iter__", None)
        may_rewind = isinstance(method, FunctionType) and not method.__module__.startswith(("torch.", "collections."))
        if self.epochs > 1 and isinstance(data, Iterator) and not may_rewind:
            raise InputError(
                f"{name} is a {kind.__name__}, which can be read only once, but epochs={self.epochs}; "
                "pass a list, a DataLoader, or an object whose __iter__ starts again"
            )
