"""Loss scaling, which keeps small float16 gradients from underflowing."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LossScale:
    """The loss's multiplier. Its state is held in tensors, so that a front end's optimizer can share it.

    A dynamic scale is divided by `factor` after a non-finite update, and multiplied by it after `period`
    finite ones in a row. The defaults are those of Keras and torch.
    """

    value: Tensor
    streak: Tensor
    """The number of finite updates since the scale last changed."""
    period: int | None = None
    """None keeps the scale static."""
    factor: float = 2.0
    maximum: float = math.inf

    @classmethod
    def from_plan(cls, setting: float | str | None) -> "LossScale | None":
        if setting is None:
            return None
        value, period = (2.0**15, 2000) if setting == "dynamic" else (setting, None)
        return cls(torch.tensor(value, dtype=torch.float64), torch.tensor(0), period)

    def record(self, finite: bool) -> None:
        if self.period is None:
            return
        value, streak = self.value.item(), self.streak.item() + 1
        if not finite:
            # Keep the scale above zero, because zero could never grow again.
            value, streak = max(value / self.factor, torch.finfo(torch.float32).tiny), 0
        elif streak >= self.period:
            value, streak = min(value * self.factor, self.maximum, torch.finfo(torch.float32).max), 0
        with torch.no_grad():
            self.value.fill_(value)
            self.streak.fill_(streak)
