"""`strategy.run` calls its function once. That stands for several replicas only while they would all do the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from keras.src.optimizers.base_optimizer import BaseOptimizer

from treadle.errors import UnsupportedError

_REPLICAS = ContextVar("replicas of strategy.run", default=1)


@contextmanager
def standing_for(replicas: int) -> Iterator[None]:
    """Mark the block as the work of `replicas` replicas. Keras has no hook on an update, so this patches `apply`."""
    token, apply = _REPLICAS.set(replicas), BaseOptimizer.apply

    def checked_apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        require_one_replica("an optimizer cannot add up their gradients")
        return apply(self, *args, **kwargs)

    if replicas > 1:
        BaseOptimizer.apply = checked_apply
    try:
        yield
    finally:
        _REPLICAS.reset(token)
        if BaseOptimizer.apply is checked_apply:
            BaseOptimizer.apply = apply


def require_one_replica(problem: str) -> None:
    if (replicas := _REPLICAS.get()) > 1:
        raise UnsupportedError(
            f"auto_select_ipus={replicas} asks for {replicas} replicas, but strategy.run calls its function once, so "
            f"{problem}; select one IPU, or use `fit`, `evaluate` or `predict`"
        )
