"""`IPUStrategy`: models that are built in its scope run on the engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

import keras
import numpy as np
import torch
from keras import tree

from treadle.errors import UnsupportedError
from treadle.ipu import config
from treadle.ipu.creation_hook import on_creation
from treadle.ipu.keras_extensions import IPURunner
from treadle.ipu.options import check_hints
from treadle.ipu.pipeline_stage import IN_SCOPE
from treadle.ipu.replication import standing_for
from treadle.keras.outfeed import to_host

__all__ = ["IPUStrategy", "IPUStrategyV1"]


class IPUStrategy:
    num_replicas_in_sync = 1
    """Always 1, because scripts multiply their batch size by it, and here the batch size is per replica."""

    def __init__(self, *, enable_keras_extensions: bool = True, **hints: Any) -> None:
        check_hints("IPUStrategy", hints)
        if not enable_keras_extensions:
            raise UnsupportedError("enable_keras_extensions=False is not supported; build the model outside the scope")

    @contextmanager
    def scope(self) -> Iterator["IPUStrategy"]:
        """Models that are built or loaded in the block gain Graphcore's methods, and keep them after it."""
        token = IN_SCOPE.set(True)
        try:
            with on_creation(keras.Model, lambda model: IPURunner(model).attach()):
                yield self
        finally:
            IN_SCOPE.reset(token)

    def run(self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        """Call `fn` once, in the scope. Return its results as host tensors, so that `.numpy()` works."""
        with self.scope(), standing_for(config.system().devices or 1):
            return tree.map_structure(_as_host_tensor, fn(*args, **kwargs or {}))


IPUStrategyV1 = IPUStrategy


def _as_host_tensor(result: Any) -> Any:
    if isinstance(result, keras.Variable):
        result = result.value.clone()
    elif isinstance(result, (Number, np.ndarray, np.generic)):
        result = torch.from_numpy(np.array(result))
    return to_host(result.detach()) if isinstance(result, torch.Tensor) else result
