"""Steps learning-rate schedulers, each when its own library's training loop would."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from treadle.engine.optim.torch_internals import mark_stepped
from treadle.errors import InputError


class Schedulers:
    """torch's step after each update, and `ReduceLROnPlateau` on a score. timm's count both updates and epochs."""

    def __init__(self, schedulers: Sequence[Any], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.all = list(schedulers)
        self._on_score = [each for each in schedulers if isinstance(_plateau_of(each), ReduceLROnPlateau)]
        self._counting = [each for each in schedulers if hasattr(each, "step_update")]
        self._per_update = [each for each in schedulers if each not in (*self._on_score, *self._counting)]
        for scheduler in schedulers:
            if not optimizers or getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
                raise InputError(
                    "the scheduler belongs to another optimizer; build it on the one that is being trained"
                )
            if not callable(getattr(scheduler, "step", None)):
                raise InputError(f"the scheduler is a {type(scheduler).__name__}, which has no `step` method")
        for scheduler in self._per_update:
            try:
                inspect.signature(scheduler.step).bind()
            except TypeError as error:
                raise InputError(
                    f"{type(scheduler).__name__}.step needs arguments; leave the scheduler out, and step it yourself"
                ) from error
        for optimizer in optimizers if schedulers else ():
            mark_stepped(optimizer)

    @property
    def run_each_update(self) -> bool:
        return bool(self._per_update or self._counting)

    def after_update(self, updates: int) -> None:
        for scheduler in self._per_update:
            scheduler.step()
        for scheduler in self._counting:
            scheduler.step_update(updates)

    def after_epoch(self, epochs: int) -> None:
        for scheduler in self._counting:
            scheduler.step(epochs)

    def after_score(self, epochs: int, by_mode: Mapping[str, float]) -> None:
        """Step each plateau scheduler on the score for its mode, which is "min" or "max"."""
        for scheduler in self._on_score:
            if (mode := _plateau_of(scheduler).mode) not in by_mode:
                raise InputError("a scheduler with mode='max' needs a metric to follow; pass `metrics=` to Trainer")
            scheduler.step(*[by_mode[mode]] if isinstance(scheduler, ReduceLROnPlateau) else [epochs, by_mode[mode]])


def _plateau_of(scheduler: Any) -> Any:
    return getattr(scheduler, "lr_scheduler", scheduler)  # timm's wraps torch's.
