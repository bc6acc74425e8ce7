"""Faster CPU implementations of some operators, for traced graphs. Importing the package registers them.

`decompositions` are passed to `make_fx`, and `rewrite` edits the graph that it returns.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from treadle.engine.compile.kernels import batch_norm, lstm, small_matmul, torch_internals
from treadle.engine.compile.kernels.algorithms import linear_arithmetic
from treadle.engine.compile.kernels.native import target_for, usable_targets
from treadle.engine.compile.kernels.rewriting import (
    call_directly,
    inline_composites,
    is_mostly_native,
    is_never_written,
    rewrite,
)

__all__ = [
    "call_directly",
    "decompositions",
    "inline_composites",
    "is_mostly_native",
    "is_never_written",
    "linear_arithmetic",
    "rewrite",
    "target_for",
    "usable_targets",
]

aten = torch.ops.aten


def decompositions(*, symbolic: bool, inductor: bool) -> dict[Any, Callable[..., Any]]:
    """With `symbolic`, leave out those that branch on sizes. Without `inductor`, those that need it to be fast."""
    table: dict[Any, Callable[..., Any]] = {aten.mkldnn_rnn_layer_backward.default: lstm.backward}
    if symbolic:
        return table
    table |= dict.fromkeys(torch_internals.batch_norm_overloads(), partial(batch_norm.forward, inductor))
    table[aten.native_batch_norm_backward.default] = partial(batch_norm.backward, inductor)
    if inductor:
        table |= {aten.mm.default: small_matmul.mm, aten.addmm.default: small_matmul.addmm}
    return table
