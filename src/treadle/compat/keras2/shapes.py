"""The shapes that a script sees are `TensorShape`s, which have `as_list`. Keras's own code keeps plain tuples."""

import functools
import sys
from typing import Any

import keras
from keras import tree

from treadle.compat.dtypes import TensorShape
from treadle.compat.keras2.spelling import Function, around

_LIBRARIES = ("keras", "torch", "treadle")


def _shape(self: Any) -> Any:
    caller = sys._getframe(1).f_globals.get("__name__", "")
    return self._shape if caller.partition(".")[0] in _LIBRARIES else TensorShape(self._shape)


def _taking_shapes(method: Function) -> Function:
    def converted(value: Any) -> Any:
        return tree.map_shape_structure(TensorShape, value) if tree.is_nested(value) else value

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*map(converted, args), **{name: converted(value) for name, value in kwargs.items()})

    return call


@around(keras.Layer, "__init__")
def _layer(initialise: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    initialise(self, *args, **kwargs)
    for name in ("build", "compute_output_shape"):
        if getattr(type(self), name).__module__.partition(".")[0] not in _LIBRARIES:
            vars(self)[name] = _taking_shapes(getattr(self, name))


class _ShapeOf:
    """It has no `__set__`, since some layers keep an argument of the same name."""

    def __init__(self, side: str) -> None:
        self._side = side

    def __get__(self, layer: Any, owner: type) -> Any:
        return self if layer is None else tree.map_structure(lambda x: TensorShape(x.shape), getattr(layer, self._side))


keras.Layer.input_shape, keras.Layer.output_shape = _ShapeOf("input"), _ShapeOf("output")
for _holder in (keras.KerasTensor, keras.Variable):
    _holder.shape = property(_shape)
    _holder.get_shape = lambda self: TensorShape(self._shape)
