"""Decides when `compile="auto"` traces and compiles, and when changing Python values are not worth another graph.

Each choice depends on operator and update counts, never on timings or on Inductor's cache. So two runs of one plan
start compiling at the same update, and give bit-identical results.
"""

import itertools
import math
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile.kernels import linear_arithmetic, target_for
from treadle.engine.compile.shapes import SeenShapes
from treadle.engine.core import TorchDispatchMode

_LONG_LIVED_UPDATES = 500
"""Python values that last this long have repaid their graph."""
_MAX_SHORT_LIVED = 4

aten = torch.ops.aten

# Rough costs in seconds. A traced graph saves the engine's Python, and runs the native kernels.
_TRACE_FIXED, _TRACE_PER_OPERATION = 0.3, 0.008
_TRACE_SAVES_PER_PASS, _TRACE_SAVES_PER_OPERATION = 4e-4, 1e-5
_KERNELS_SAVE_PER_MULTIPLY, _KERNELS_SAVE_PER_ELEMENT = 2e-12, 2e-9
_MIN_LINEAR_SAVING, _MIN_INFERENCE_SAVING = 1e-4, 5e-3
# Inductor saves the overhead of each operation and most trips to memory, but speeds up no matrix product.
_COMPILE_FIXED, _COMPILE_PER_OPERATION = 8.0, 0.06
_COMPILE_SAVES_PER_OPERATION = 1e-5
_COMPILE_SAVES_PER_ELEMENT = {"cpu": 2e-10, "cuda": 2e-12}


class BreakEven(NamedTuple):
    """The numbers of updates that repay tracing the step, and compiling it with Inductor."""

    trace: int
    inductor: int


class OpCounter(TorchDispatchMode):
    """Counts the operators and output elements of one eager update, to estimate the time that a graph would save."""

    supports_higher_order_operators = True

    def __init__(self, *, inference: bool = False) -> None:
        super().__init__()
        self._inference = inference
        self._operations = 0
        self._kernels_save = self._inductor_saves = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not getattr(func, "is_view", False):
            self._operations += 1
            for tensor in result if isinstance(result, tuple) else (result,):
                if isinstance(tensor, Tensor):
                    self._inductor_saves += tensor.numel() * _COMPILE_SAVES_PER_ELEMENT.get(tensor.device.type, 0)
        if func is aten.convolution.default and result.is_cpu and result.ndim == 4:
            multiplies = args[1].shape[1:].numel() * (1 if self._inference else 3)  # Training adds two gradients.
            saved = result.numel() * (multiplies * _KERNELS_SAVE_PER_MULTIPLY + _KERNELS_SAVE_PER_ELEMENT)
            # A small layer is not worth the check, which may have to build the kernels.
            if saved > _TRACE_SAVES_PER_PASS and target_for(result.dtype, result.shape[1]):
                self._kernels_save += saved
        elif func in (aten.mm.default, aten.addmm.default) and result.is_cpu:
            slow_blas = result.dtype == torch.float32 and hardware.is_amd()
            saved = result.numel() * len(args[-1]) * _KERNELS_SAVE_PER_MULTIPLY * (3 if slow_blas else 1)
            if saved > _MIN_LINEAR_SAVING and linear_arithmetic(args[-2], result.shape[1], inference=self._inference):
                self._kernels_save += saved
        return result

    def passes_to_repay(self) -> int | None:
        """For an inference pass. None if the kernels save too little of it."""
        cost = _TRACE_FIXED + _TRACE_PER_OPERATION * self._operations
        return math.ceil(cost / self._kernels_save) if self._kernels_save > _MIN_INFERENCE_SAVING else None

    def break_even(self, passes: int) -> BreakEven:
        """Each update has `passes` passes."""
        operations = self._operations
        trace_saves = _TRACE_SAVES_PER_PASS * passes + _TRACE_SAVES_PER_OPERATION * operations + self._kernels_save
        trace = (_TRACE_FIXED + _TRACE_PER_OPERATION * operations / passes) / trace_saves
        cost = _COMPILE_FIXED + _COMPILE_PER_OPERATION * operations / passes
        unfused = max(self._inductor_saves - self._kernels_save, 0)  # The kernels already fuse their neighbours.
        inductor = cost / (unfused + _COMPILE_SAVES_PER_OPERATION * operations)
        return BreakEven(math.ceil(min(trace, inductor)), math.ceil(inductor))


def repays(break_even: int | None, done: int, planned: int | None) -> bool:
    """Return whether a cost is worth paying after `done` updates, in a run that will end at update `planned`.

    Both counts include the trainer's earlier runs, so that many short runs, such as one per epoch, compile eventually.
    A run of unknown length is expected to go on for as long as it has run.
    """
    return break_even is not None and (done if planned is None else planned) >= break_even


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
