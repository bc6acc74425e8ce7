"""Keras 2's arguments and behaviour for layers, activations and regularizers."""

from numbers import Integral
from typing import Any

import keras
import numpy as np
import torch
from keras import layers
from keras.src import activations
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.layers.regularization.spatial_dropout import BaseSpatialDropout

from treadle.compat import seeds
from treadle.compat.names import export, provide
from treadle.compat.ops.nn import KERAS_ACTIVATIONS, SAVED_AS, dropout
from treadle.compat.patching import ArgumentMap, Function, monkeypatch
from treadle.compat.replicas.collectives import norm_group_size
from treadle.engine.distributed import active_sync_mode
from treadle.errors import DimensionError, UnsupportedError
from treadle.keras.context import UNBIASED
from treadle.keras.lowerings import bessel_correction

_ADD_WEIGHT_ORDER = ("name", "shape", "dtype", "initializer", "regularizer", "trainable", "constraint")


def _as_shape(shape: Any) -> Any:
    return (shape,) if isinstance(shape, Integral) else shape


@monkeypatch(keras.Layer, "__init__")
def _init_layer(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Accept `weights=`, and a first layer's `input_shape=` and its variants, which Keras 3 would warn about."""
    shape, size = kwargs.pop("input_shape", None), kwargs.pop("batch_size", None)
    shape = _as_shape(kwargs.pop("input_dim", None) if shape is None else shape)
    batch_shape = kwargs.pop("batch_input_shape", None if shape is None else (size, *shape))
    weights = kwargs.pop("weights", None)
    init(self, *args, **kwargs)
    if batch_shape is not None:
        self._batch_input_shape = tuple(batch_shape)
    if weights is not None:
        vars(self)["_initial_weights"] = [np.array(array) for array in weights]


@monkeypatch(keras.Layer, "_post_build")
def _set_initial_weights(post_build: Function, self: Any) -> None:
    """Apply the `weights=` argument once the layer is built."""
    if (arrays := vars(self).pop("_initial_weights", None)) is not None:
        expected, given = [weight.shape for weight in self.weights], [array.shape for array in arrays]
        if expected != given:
            raise DimensionError(f"{self.name} was given weights of shapes {given}, but has {expected}")
        for weight, array in zip(self.weights, arrays, strict=True):
            if weight._value is None:  # Symbolic call: an assignment would be lost, so replace the initializer.
                weight._initializer = lambda _, dtype, array=array: keras.ops.convert_to_tensor(array, dtype)
            else:
                weight._direct_assign(keras.ops.convert_to_tensor(array, weight._dtype))
    post_build(self)


@monkeypatch(layers.Embedding, "__init__")
def _init_embedding(init: Function, self: Any, *args: Any, input_length: Any = None, **kwargs: Any) -> None:
    """Always declare an input shape, so that a Sequential model that starts with an Embedding is built at once."""
    if not kwargs.keys() & {"input_shape", "batch_input_shape"}:
        kwargs["input_shape"] = (None,) if input_length is None else input_length
    init(self, *args, **kwargs)


@monkeypatch(layers.InputLayer, "__init__")
def _init_input_layer(init: Function, self: Any, shape: Any = None, *args: Any, **kwargs: Any) -> None:
    init(self, _as_shape(kwargs.pop("input_shape", shape)), *args, **kwargs)


@monkeypatch(layers.Bidirectional, "__init__")
@monkeypatch(layers.RNN, "__init__")
@monkeypatch(layers.TimeDistributed, "__init__")
def _enable_masking(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Pass a sequence's mask on to the next layer and to the loss."""
    init(self, *args, **kwargs)
    self.supports_masking = True


@monkeypatch(keras.Layer, "add_weight")
@monkeypatch(keras.Metric, "add_weight")
def _add_weight(add: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], str):
        args, kwargs = (), ArgumentMap(order=_ADD_WEIGHT_ORDER).translate("add_weight", args, kwargs)[1]
    return add(self, *args, **kwargs)


@monkeypatch(layers.BatchNormalization, "__init__")
def _init_batch_norm(init: Function, self: Any, *args: Any, fused: bool | None = None, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    self._may_fuse = fused is None or fused


@monkeypatch(layers.BatchNormalization, "build")
def _build_batch_norm(build: Function, self: Any, input_shape: Any) -> None:
    """TensorFlow fuses a batch norm of images or volumes, and that kernel's moving variance is unbiased."""
    build(self, input_shape)
    rank, plain = len(input_shape), not getattr(self, "renorm", False) and self.compute_dtype != "float64"
    setattr(self, UNBIASED, self._may_fuse and plain and rank in (4, 5) and self.axis % rank in (1, rank - 1))


@monkeypatch(layers.BatchNormalization, "call")
def _call_batch_norm(call: Function, self: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """Masked steps count in the statistics too."""
    if not (training and self.trainable and getattr(self, UNBIASED, False)) or in_symbolic_scope():
        return call(self, inputs, training)
    decayed = self.moving_variance.value * self.momentum
    outputs, count = call(self, inputs, training), inputs.numel() // inputs.shape[self.axis]
    count *= norm_group_size(self)
    if sync_mode := active_sync_mode():
        count = sync_mode.all_reduce(torch.tensor(float(count), device=inputs.device))
    self.moving_variance.assign(decayed + (self.moving_variance.value - decayed) * bessel_correction(count))
    return outputs


@monkeypatch(BaseSpatialDropout, "call")
@monkeypatch(layers.Dropout, "call")
def _call_dropout(call: Function, self: Any, inputs: Any, training: Any = False) -> Any:
    if not (training and seeds.is_eager()):
        return call(self, inputs, training)
    noise_shape = self._get_noise_shape(inputs) if isinstance(self, BaseSpatialDropout) else self.noise_shape
    shape = [size or inputs.shape[axis] for axis, size in enumerate(noise_shape or inputs.shape)]
    return dropout(inputs, self.rate, shape, self.seed)


@monkeypatch(layers.Resizing, "__init__")
def _init_resizing(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    if self.interpolation == "bicubic":
        raise UnsupportedError("Resizing's 'bicubic' has another kernel than TensorFlow's; use 'bilinear' or 'nearest'")


@monkeypatch(keras.Layer, "_get_regularization_losses")
def _regularize_frozen_weights(get: Function, self: Any) -> list[Any]:
    """A frozen weight's penalty counts in the loss too."""
    frozen = [weight for weight in self.non_trainable_weights if weight.regularizer is not None]
    return [*get(self), *(weight.regularizer(weight.value) for weight in frozen)]


_NAME = {"name": lambda name: name and name.replace("/", "_")}  # Keras 3 reserves the slash for paths.
ArgumentMap(order=("trainable", "name", "dtype"), converted=_NAME, only={"dynamic": False}).patch(keras.Layer)
ArgumentMap(order=("name", "index"), converted=_NAME).patch(keras.Model, "get_layer")
ArgumentMap(renamed={"l": "l1"}).patch(keras.regularizers.L1)
ArgumentMap(renamed={"l": "l2"}).patch(keras.regularizers.L2)
ArgumentMap(only={"virtual_batch_size": None, "adjustment": None}).patch(layers.BatchNormalization)
ArgumentMap(renamed={"alpha": "negative_slope"}).patch(layers.LeakyReLU)
ArgumentMap(only={"time_major": False}).patch(layers.RNN)
for _rank in (1, 2, 3):
    _pool = ArgumentMap(order=("pool_size", "strides", "padding", "data_format"), defaults={"pool_size": 2})
    _pool.patch(getattr(layers, f"AveragePooling{_rank}D"))
    ArgumentMap(defaults={"recurrent_activation": "hard_sigmoid"}).patch(getattr(layers, f"ConvLSTM{_rank}D"))
# As in Keras 2, initialize an attention kernel like a convolution's: don't tell the initializer its input/output axes.
layers.EinsumDense._update_kernel_initializer = lambda self, *_: self.kernel_initializer
provide(lambda l1=0.01, l2=0.01: keras.regularizers.L1L2(l1, l2), "keras.regularizers.l1_l2")
provide(ArgumentMap(renamed={"alpha": "negative_slope"}).wrap("relu", activations.relu), "keras.activations.relu")


@export("keras.activations.hard_sigmoid")
def hard_sigmoid(x: Any) -> Any:
    """Keras 2's version, with slope 0.2. Keras 3 uses 1/6."""
    return keras.ops.clip(0.2 * x + 0.5, 0, 1)


keras.saving.register_keras_serializable("tensorflow")(hard_sigmoid)
_ACTIVATIONS: dict[Any, Any] = {**KERAS_ACTIVATIONS, "hard_sigmoid": hard_sigmoid}
_ACTIVATIONS[keras.activations.relu] = activations.relu


@monkeypatch(activations, "get")
def _get_activation(get: Function, identifier: Any) -> Any:
    return get(next((replacement for known, replacement in _ACTIVATIONS.items() if identifier == known), identifier))


@monkeypatch(activations, "serialize")
def _serialize_activation(serialize: Function, activation: Any) -> Any:
    return serialize(SAVED_AS.get(activation, activation))


def _get_name(self: Any) -> str:
    try:
        return vars(self)["name"]
    except KeyError:
        raise AttributeError("name") from None


keras.Layer.name = keras.Layer._name = property(_get_name, lambda self, name: vars(self).update(name=name))
