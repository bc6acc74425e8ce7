"""`IPUStrategy`: models that are built in its scope run on the engine."""

import logging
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
from treadle.ipu.model import IPURunner
from treadle.ipu.options import check_hints
from treadle.ipu.watching import IN_SCOPE, on_creation

__all__ = ["IPUStrategy", "IPUStrategyV1"]

log = logging.getLogger("treadle")


class IPUStrategy:
    num_replicas_in_sync = 1
    """Scripts multiply their batch size by this. Each replica takes whole batches here, so that must not grow."""

    def __init__(self, *, enable_keras_extensions: bool = True, **hints: Any) -> None:
        check_hints("IPUStrategy", hints)
        if not enable_keras_extensions:
            raise UnsupportedError("enable_keras_extensions=False is not supported; build the model outside the scope")
        self._warned = False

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
        """Call `fn` once, in the scope, as the first replica. Its results are host tensors, which have `.numpy()`."""
        if (devices := config.system().devices or 1) > 1 and not self._warned:
            self._warned = True
            log.warning("strategy.run runs as one replica, though auto_select_ipus=%d; only `fit` replicates", devices)
        with self.scope():
            return tree.map_structure(_on_host, fn(*args, **kwargs or {}))


IPUStrategyV1 = IPUStrategy


def _on_host(result: Any) -> Any:
    if isinstance(result, keras.Variable):
        result = result.value.clone()
    elif isinstance(result, (Number, np.ndarray, np.generic)):
        result = torch.from_numpy(np.array(result))
    if not isinstance(result, torch.Tensor):
        return result
    return result.detach().to("cpu", torch.float32 if result.dtype == torch.bfloat16 else None)
