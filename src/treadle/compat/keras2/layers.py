"""Layers, activations and regularizers."""

from numbers import Integral
from typing import Any

import keras
import numpy as np
from keras import layers
from keras.src import activations

from treadle.compat.keras2.spelling import Function, Spelling, around
from treadle.compat.names import export, provide
from treadle.compat.ops.nn import KERAS_ACTIVATIONS
from treadle.errors import DimensionError

_WEIGHT_ORDER = ("name", "shape", "dtype", "initializer", "regularizer", "trainable", "constraint")


def _shape(shape: Any) -> Any:
    return (shape,) if isinstance(shape, Integral) else shape


@around(keras.Layer, "__init__")
def _layer(initialise: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """A first layer may give the model's input shape, of which Keras 3 would warn."""
    shape, size = kwargs.pop("input_shape", None), kwargs.pop("batch_size", None)
    shape = _shape(kwargs.pop("input_dim", None) if shape is None else shape)
    whole = kwargs.pop("batch_input_shape", None if shape is None else (size, *shape))
    weights = kwargs.pop("weights", None)
    initialise(self, *args, **kwargs)
    if whole is not None:
        self._batch_input_shape = tuple(whole)
    if weights is not None:
        vars(self)["_given_weights"] = [np.array(array) for array in weights]


@around(keras.Layer, "_post_build")
def _set_given_weights(finish: Function, self: Any) -> None:
    """`weights=` takes effect when the layer is built."""
    if (arrays := vars(self).pop("_given_weights", None)) is not None:
        own, given = [weight.shape for weight in self.weights], [array.shape for array in arrays]
        if own != given:
            raise DimensionError(f"{self.name} was given weights of shapes {given}, but has {own}")
        for weight, array in zip(self.weights, arrays, strict=True):
            if weight._value is None:  # Inside a symbolic call, where an assignment would be thrown away.
                weight._initializer = lambda _, dtype, array=array: keras.ops.convert_to_tensor(array, dtype)
            else:
                weight._direct_assign(keras.ops.convert_to_tensor(array, weight._dtype))
    finish(self)


@around(layers.Embedding, "__init__")
def _embedding(initialise: Function, self: Any, *args: Any, input_length: Any = None, **kwargs: Any) -> None:
    """An embedding always gives the input shape, so a Sequential model that starts with one is built at once."""
    if not kwargs.keys() & {"input_shape", "batch_input_shape"}:
        kwargs["input_shape"] = (None,) if input_length is None else input_length
    initialise(self, *args, **kwargs)


@around(layers.InputLayer, "__init__")
def _input(initialise: Function, self: Any, shape: Any = None, *args: Any, **kwargs: Any) -> None:
    initialise(self, _shape(kwargs.pop("input_shape", shape)), *args, **kwargs)


def _keeping_masks(initialise: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """A sequence keeps its mask for the next layer, and for the loss."""
    initialise(self, *args, **kwargs)
    self.supports_masking = True


for _sequential in (layers.Bidirectional, layers.RNN, layers.TimeDistributed):
    around(_sequential, "__init__")(_keeping_masks)


def _add_weight(add: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], str):
        args, kwargs = (), Spelling(order=_WEIGHT_ORDER).translate("add_weight", args, kwargs)[1]
    return add(self, *args, **kwargs)


around(keras.Layer, "add_weight")(_add_weight)
around(keras.Metric, "add_weight")(_add_weight)

_NAME = {"name": lambda name: name and name.replace("/", "_")}  # Keras 3 keeps the slash for paths.
Spelling(order=("trainable", "name", "dtype"), converted=_NAME, only={"dynamic": False}).teach(keras.Layer)
Spelling(order=("name", "index"), converted=_NAME).teach(keras.Model, "get_layer")
Spelling(renamed={"l": "l1"}).teach(keras.regularizers.L1)
Spelling(renamed={"l": "l2"}).teach(keras.regularizers.L2)
Spelling(hints=("fused",), only={"virtual_batch_size": None, "adjustment": None}).teach(layers.BatchNormalization)
Spelling(renamed={"alpha": "negative_slope"}).teach(layers.LeakyReLU)
Spelling(only={"time_major": False}).teach(layers.RNN)
for _rank in (1, 2, 3):
    _pool = Spelling(order=("pool_size", "strides", "padding", "data_format"), defaults={"pool_size": 2})
    _pool.teach(getattr(layers, f"AveragePooling{_rank}D"))
    Spelling(defaults={"recurrent_activation": "hard_sigmoid"}).teach(getattr(layers, f"ConvLSTM{_rank}D"))
# Keras 2 counts the fans of an attention kernel as it does a convolution's.
layers.EinsumDense._update_kernel_initializer = lambda self, *_: self.kernel_initializer
provide(lambda l1=0.01, l2=0.01: keras.regularizers.L1L2(l1, l2), "keras.regularizers.l1_l2")
provide(Spelling(renamed={"alpha": "negative_slope"}).wrap("relu", activations.relu), "keras.activations.relu")


@export("keras.activations.hard_sigmoid")
def hard_sigmoid(x: Any) -> Any:
    """Keras 3 has another slope."""
    return keras.ops.clip(0.2 * x + 0.5, 0, 1)


keras.saving.register_keras_serializable("tensorflow")(hard_sigmoid)
_ACTIVATIONS: dict[Any, Any] = {**KERAS_ACTIVATIONS, "hard_sigmoid": hard_sigmoid}
_ACTIVATIONS[keras.activations.relu] = activations.relu


@around(activations, "get")
def _activation(get: Function, identifier: Any) -> Any:
    return get(next((same for known, same in _ACTIVATIONS.items() if identifier == known), identifier))


def _get_name(self: Any) -> str:
    try:
        return vars(self)["name"]
    except KeyError:
        raise AttributeError("name") from None


keras.Layer.name = keras.Layer._name = property(_get_name, lambda self, name: vars(self).update(name=name))
