"""Makes Keras shapes `TensorShape`s in user code, so `as_list` works. Keras, torch and treadle still get tuples."""

import functools
from typing import Any

import keras
from keras import tree

from treadle.compat.dtypes import TensorShape
from treadle.compat.patching import LIBRARIES, Function, monkeypatch, patch_for_scripts


def _with_tensor_shapes(method: Function) -> Function:
    def converted(value: Any) -> Any:
        return tree.map_shape_structure(TensorShape, value) if tree.is_nested(value) else value

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*map(converted, args), **{name: converted(value) for name, value in kwargs.items()})

    return call


@monkeypatch(keras.Layer, "__init__")
def _init_layer(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    for name in ("build", "compute_output_shape"):
        if getattr(type(self), name).__module__.partition(".")[0] not in LIBRARIES:
            vars(self)[name] = _with_tensor_shapes(getattr(self, name))


class _LayerShape:
    """The descriptor for `Layer.input_shape` and `output_shape`. It has no `__set__`, so layers can assign to them."""

    def __init__(self, side: str) -> None:
        self._side = side

    def __get__(self, layer: Any, owner: type) -> Any:
        return self if layer is None else tree.map_structure(lambda x: TensorShape(x.shape), getattr(layer, self._side))


keras.Layer.input_shape, keras.Layer.output_shape = _LayerShape("input"), _LayerShape("output")
for _class in (keras.KerasTensor, keras.Variable):
    _class.get_shape = lambda self: TensorShape(self._shape)
    patch_for_scripts(_class, "shape", _class.get_shape)
