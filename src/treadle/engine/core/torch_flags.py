"""Sets torch's process-wide kernel flags to what a precision promises, for the length of a block.

torch has two interfaces for TF32, and reading the older one raises unless they agree. So both are set and restored.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

from treadle.engine.plan import PRECISIONS

_EXACT = "none", "ieee"


@contextmanager
def backend_flags(precision: str) -> Iterator[None]:
    """Make cuDNN deterministic. Unless `precision` computes in 16 bits, keep float32 from running as TF32 or bf16."""
    with ExitStack() as undo:
        for name, value in (("deterministic", True), ("benchmark", False)):
            undo.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        if PRECISIONS[precision][0] in ("float32", "float64"):
            _use_float32(undo)
        yield


def _use_float32(undo: ExitStack) -> None:
    onednn: Any = mkldnn
    if _set_exact(undo, cudnn.conv, cudnn.rnn):  # type: ignore[attr-defined]
        try:
            allowed = cudnn.allow_tf32
        except RuntimeError:  # It now disagrees, so it is on.
            allowed = True
        undo.callback(setattr, cudnn, "allow_tf32", allowed)
        cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]
    if _set_exact(undo, cuda.matmul, onednn.matmul):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    _set_exact(undo, onednn.conv, onednn.rnn)


def _set_exact(undo: ExitStack, *operators: Any) -> bool:
    """Set the operators' `fp32_precision` to "ieee" if any of them rounds, and return whether one did."""
    before = [operator.fp32_precision for operator in operators]
    if all(value in _EXACT for value in before):
        return False
    for operator, value in zip(operators, before, strict=True):
        undo.callback(_restore, operator, value)
        operator.fp32_precision = "ieee"
    return True


def _restore(operator: Any, value: str) -> None:
    operator.fp32_precision = "none"  # The value may have been inherited from `torch.backends.fp32_precision`.
    if operator.fp32_precision != value:
        operator.fp32_precision = value
