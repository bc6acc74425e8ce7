"""Faster CPU implementations of some operators, for compiled steps. Importing the package registers them.

`DECOMPOSITIONS` is passed to `make_fx`, and `rewrite` edits the graph that it returns.
"""

from collections.abc import Callable
from typing import Any

import torch

from treadle.engine.compile.kernels import batch_norm, lstm, small_matmul, torch_internals
from treadle.engine.compile.kernels.passes import rewrite

__all__ = ["DECOMPOSITIONS", "SYMBOLIC_DECOMPOSITIONS", "rewrite"]

aten = torch.ops.aten

SYMBOLIC_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.mkldnn_rnn_layer_backward.default: lstm.backward}
"""Those that do not branch on sizes, and so suit a graph whose sizes are symbolic."""
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **SYMBOLIC_DECOMPOSITIONS,
    **dict.fromkeys(torch_internals.batch_norm_overloads(), batch_norm.forward),
    aten.native_batch_norm_backward.default: batch_norm.backward,
    aten.mm.default: small_matmul.mm,
    aten.addmm.default: small_matmul.addmm,
}
