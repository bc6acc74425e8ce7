"""Keeps Keras on the engine's device, and makes a seed give the same first weights on every device.

Keras picks a default device of its own, and draws from that device's generator, whose numbers differ from the CPU's.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import keras
import numpy as np
import torch
from keras.src.backend import Variable
from keras.src.backend.torch.ops import core
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.engine import hardware
from treadle.engine.core import constant

_MAX_CONSTANT_SIZE = 4096
_P = ParamSpec("_P")
_R = TypeVar("_R")


def device_of(model: keras.Model) -> torch.device:
    """Return the device on which the engine runs a model. `KERAS_TORCH_DEVICE` overrides treadle's own choice."""
    is_float64 = any(layer.variable_dtype == "float64" for layer in model._flatten_layers())
    return hardware.device_for("64.64" if is_float64 else "32.32", os.environ.get("KERAS_TORCH_DEVICE"))


def on_engine_device(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorate a method of `Runner`, so that optimizers, metrics and custom steps make tensors beside the weights."""

    @functools.wraps(method)
    def scoped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        runner: Any = args[0]
        with keras.device(str(device_of(runner.model))):
            return method(*args, **kwargs)

    return scoped


class CachedConstants(TorchFunctionMode):
    """Takes from `constant` the small tensors that Keras makes from lists, such as each loss's shape."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._like = like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.as_tensor and args and kwargs.get("dtype") and kwargs.get("device") == str(self._like.device):
            values = args[0]
            is_list = isinstance(values, (list, tuple)) and all(isinstance(x, (int, float)) for x in values)
            if (is_list or isinstance(values, np.ndarray)) and np.size(values) <= _MAX_CONSTANT_SIZE:
                return constant(values, self._like, kwargs["dtype"]).clone()
        return func(*args, **kwargs)


def _initialize_on_cpu(initialize: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(initialize)
    def with_initializer(variable: Any, initializer: Callable[..., Any]) -> None:
        def on_cpu(*args: Any, **kwargs: Any) -> Any:
            with keras.device("cpu"):
                return initializer(*args, **kwargs)

        initialize(variable, initializer if str(core.get_device()) in ("cpu", "meta") else on_cpu)

    return with_initializer


Variable._initialize_with_initializer = _initialize_on_cpu(Variable._initialize_with_initializer)
if os.environ.get(hardware.DEVICE_VARIABLE) == "cpu":  # Keras would still build models, and call them, on a GPU.
    core.DEFAULT_DEVICE = os.environ.get("KERAS_TORCH_DEVICE", "cpu")
