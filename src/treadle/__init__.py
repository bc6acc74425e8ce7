"""State a batch plan, and train on one fast engine."""

import os
from typing import TYPE_CHECKING

from treadle.engine.plan import Plan
from treadle.errors import DimensionError

if TYPE_CHECKING:
    from treadle.engine.infeed import SyntheticData
    from treadle.engine.trainer import Trainer

__all__ = ["DimensionError", "Plan", "SyntheticData", "Trainer"]

os.environ.setdefault("KERAS_BACKEND", "torch")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    # These names load torch, which `treadle --help` must not wait for.
    if name in __all__:
        from treadle.engine.infeed import SyntheticData
        from treadle.engine.trainer import Trainer

        return {"SyntheticData": SyntheticData, "Trainer": Trainer}[name]
    raise AttributeError(f"module 'treadle' has no attribute {name!r}")
