"""Decides when `compile="auto"` starts compiling, and when changing Python values are not worth another graph.

Each choice depends on operator and update counts, never on timings or on Inductor's cache. So two runs of one plan
start compiling at the same update, and give bit-identical results.
"""

import itertools
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from treadle.engine.compile.shapes import SeenShapes
from treadle.engine.core import TorchDispatchMode

UNKNOWN_LENGTH_UPDATES = 500
"""A run of unknown length compiles after this many updates."""

_LONG_LIVED_UPDATES = 500
"""Python values that last this long have repaid their graph."""
_MAX_SHORT_LIVED = 4

# Rough costs in seconds. Compiling saves the overhead of each operation and most trips to memory, but
# does not speed up convolutions or matrix products.
_SAVED_PER_OPERATION = 2e-5
_SAVED_PER_ELEMENT = {"cpu": 5e-10, "cuda": 2e-12}
_COMPILE_FIXED = 8.0
_COMPILE_PER_OPERATION = 0.06


class OpCounter(TorchDispatchMode):
    """Counts the operators and output elements of one eager update, to estimate the time that compiling would save."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._operations = 0
        self._saved = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not getattr(func, "is_view", False):
            self._operations += 1
            for tensor in result if isinstance(result, tuple) else (result,):
                if isinstance(tensor, Tensor):
                    self._saved += tensor.numel() * _SAVED_PER_ELEMENT.get(tensor.device.type, 0)
        return result

    def updates_to_repay(self, passes: int) -> int:
        """Return the number of updates after which compiling breaks even. Each update has `passes` passes."""
        cost = _COMPILE_FIXED + _COMPILE_PER_OPERATION * self._operations / passes
        return math.ceil(cost / (self._saved + _SAVED_PER_OPERATION * self._operations))


def should_compile(updates_to_repay: int | None, done: int, planned: int | None) -> bool:
    """Return whether to compile after `done` updates, in a run that will end at update `planned`.

    Both counts include the trainer's earlier runs, so that many short runs, such as one per epoch, compile eventually.
    """
    if planned is None:
        return done >= UNKNOWN_LENGTH_UPDATES
    return updates_to_repay is not None and planned >= updates_to_repay


@dataclass
class History:
    """The shapes and the changes of Python values that one function has met. A checkpoint stores these fields."""

    shapes: dict[str, SeenShapes] = field(default_factory=dict)
    changes: list[int] = field(default_factory=list)
    """The update at which each new set of values first appeared."""
    checksum: int | None = None
    """Of the newest values, so that a resumed run can tell whether they have changed since."""

    def record(self, update: int, values: str, *, first: bool) -> None:
        """Note values that have no graph. `first` says that the caller has seen none before, as after a resume."""
        checksum = zlib.crc32(values.encode())
        if checksum != self.checksum or not (first or self.changes[-1] == update):
            self.changes.append(update)
        self.checksum = checksum

    def is_unsettled(self, update: int) -> bool:
        """Return whether the values changed in this update and the last. They are compiled only if they now stay."""
        return len(self.changes) > 1 and self.changes[-2] + 1 >= self.changes[-1] == update

    @property
    def changes_too_often(self) -> bool:
        """Whether to stop compiling for good. Values that lasted a single update count twice."""
        lifetimes = [after - before for before, after in itertools.pairwise(self.changes)]
        return sum((updates < _LONG_LIVED_UPDATES) + (updates <= 1) for updates in lifetimes) >= _MAX_SHORT_LIVED
