"""Tensors that suit a device: constants that are copied to it once, and the widest float that it has."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.engine.core.torch_internals import outside_modes


def constant(values: float | Sequence[float], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, from a cache. The caller must not write to it.

    Making a tensor from Python numbers is a blocking copy, for which the host waits until the device is idle.
    """
    if torch.compiler.is_compiling():  # Dynamo and the ONNX exporter store a literal.
        return like.new_tensor(values)
    array = np.asarray(values, np.float64)
    return _cached(array.tobytes(), array.shape, like.dtype, like.device)


@functools.lru_cache(256)
def _cached(content: bytes, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with outside_modes():  # So that a trace gets a real tensor, and the first pass makes the same calls as the others.
        return torch.tensor(np.frombuffer(content).reshape(shape), dtype=dtype).to(device)
