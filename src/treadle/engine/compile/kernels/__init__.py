"""Faster forms of operators for a compiled step on a CPU.

`DECOMPOSITIONS` act during a trace, and `rewrite` after it. Importing this package registers every operator that
compiled code may call.
"""

from collections.abc import Callable
from typing import Any

import torch

from treadle.engine.compile.kernels import lstm, norm, products
from treadle.engine.compile.kernels.passes import rewrite

__all__ = ["DECOMPOSITIONS", "rewrite"]

aten = torch.ops.aten

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: norm.forward,
    aten._native_batch_norm_legit.default: norm.forward,
    aten.native_batch_norm_backward.default: norm.backward,
    aten.mkldnn_rnn_layer_backward.default: lstm.backward,
    aten.mm.default: products.product,
    aten.addmm.default: products.product_with_bias,
}
