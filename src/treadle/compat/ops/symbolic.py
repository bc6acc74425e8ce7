"""The `op` decorator, which registers a `tf` operation and makes it work on a functional model's symbolic tensors."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common.keras_tensor import any_symbolic_tensors
from keras.src.utils.naming import auto_name

from treadle.compat.names import provide
from treadle.compat.tensors import snapshot

Function = Callable[..., Any]
_FUNCTIONS: dict[str, Function] = {}


@keras.saving.register_keras_serializable("treadle")
class TFOpLambda(keras.Operation):
    """A `tf` operation as a node in a functional model. Keras records its arguments."""

    def __init__(self, function: str, name: str | None = None) -> None:
        super().__init__(name=name or auto_name(f"tf.{function}"))
        self.function = function

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return _FUNCTIONS[self.function](*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {"function": self.function, "name": self.name}


def op(*paths: str) -> Callable[[Function], Function]:
    """Register a function under these paths in `tf`. It also accepts, and ignores, TensorFlow's `name` argument."""

    def declare(function: Function) -> Function:
        _FUNCTIONS[paths[0]] = function

        @functools.wraps(function)
        def operation(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
            if any_symbolic_tensors(args, kwargs):
                return TFOpLambda(paths[0])(*args, **kwargs)
            result = function(*args, **kwargs)
            if any(isinstance(argument, keras.Variable) for argument in (*args, *kwargs.values())):
                return keras.tree.map_structure(snapshot, result)
            return result

        operation.__name__ = operation.__qualname__ = paths[0].rpartition(".")[2]
        keras.saving.register_keras_serializable("tensorflow", paths[0])(operation)
        return provide(operation, *(f"tf.{path}" for path in paths))

    return declare
