"""The sum of gradients over replicas, which every optimizer takes under `strategy.run`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from keras.src.optimizers.base_optimizer import BaseOptimizer
from torch import Tensor

from treadle.compat.patching import Function, monkeypatch
from treadle.compat.replicas.lockstep import running_replica

_AGGREGATED = ContextVar("gradients are aggregated", default=False)


def sum_over_replicas(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    if (replica := running_replica()) is None or _AGGREGATED.get():
        return list(gradients)

    def add(by_replica: list[Any]) -> list[Any]:
        columns = zip(*by_replica, strict=True)
        totals = [None if column[0] is None else functools.reduce(torch.add, column) for column in columns]
        return [[None if total is None else total.clone() for total in totals] for _ in by_replica]

    shapes = tuple(None if gradient is None else gradient.shape for gradient in gradients)
    return replica.collective("an optimizer's update", list(gradients), add, shapes)


@contextmanager
def aggregated() -> Iterator[None]:
    """Make the optimizers in the block take their gradients as they are."""
    token = _AGGREGATED.set(True)
    try:
        yield
    finally:
        _AGGREGATED.reset(token)


@monkeypatch(BaseOptimizer, "apply")
def _apply_the_sum(apply: Function, self: Any, grads: Any, trainable_variables: Any = None) -> None:
    apply(self, grads if running_replica() is None else sum_over_replicas(grads), trainable_variables)
