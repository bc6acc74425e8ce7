"""`tensorflow_addons.optimizers.SGDW`, and the layers of `ipu_tensorflow_addons` that have a Keras equivalent."""

from dataclasses import replace
from typing import Any

import keras
import torch
from keras import layers
from torch import Tensor

from treadle.compat.names import provide
from treadle.compat.patching import ArgumentMap
from treadle.keras.optimizers import SGDW

provide(SGDW, "tensorflow_addons.optimizers.SGDW")


@keras.saving.register_keras_serializable("treadle")
class StridedGroupNormalization(layers.GroupNormalization):
    """Graphcore's default grouping, in which channel `c` is in group `c % groups`."""

    def call(self, inputs: Tensor) -> Tensor:
        x = inputs.movedim(self.axis, -1).unflatten(-1, (-1, self.groups))
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(x, list(range(1, x.ndim - 1)), correction=0, keepdim=True)
        x = ((x - mean) * (variance + self.epsilon).rsqrt()).flatten(-2)
        x = x * self.gamma.value if self.scale else x
        x = x + self.beta.value if self.center else x
        return keras.ops.cast(x.movedim(-1, self.axis), self.compute_dtype)


def _group_norm(*, strided_channel_grouping: bool = True, **kwargs: Any) -> Any:
    strided = strided_channel_grouping and kwargs["groups"] > 1
    return (StridedGroupNormalization if strided else layers.GroupNormalization)(**kwargs)


_POPNN_HINTS = ("available_memory_proportion_bwd", "available_memory_proportion_fwd", "options", "options_bwd")
_RNN = ArgumentMap(hints=(*_POPNN_HINTS, "partials_dtype"), renamed={"dropout_seed": "seed"})
_NORM = ArgumentMap(renamed={"channels_axis": "axis"})
_SERIAL_ARGS = ("serialization_factor", "serialization_dimension")

_LAYERS = {
    ("AssumeEqualAcrossReplicas",): (layers.Identity, ArgumentMap(order=("inplace",), hints=("inplace",))),
    ("Dense",): (layers.Dense, ArgumentMap()),
    ("Dropout",): (layers.Dropout, ArgumentMap(hints=("ref",))),
    ("Embedding",): (layers.Embedding, ArgumentMap(hints=("serialization_factor",))),
    ("GroupNormalization", "GroupNorm"): (
        _group_norm,
        replace(_NORM, order=("dtype", "groups", "channels_axis"), defaults={"groups": 2}),
    ),
    ("GRU", "PopnnGRU"): (layers.GRU, _RNN),
    ("InstanceNormalization", "InstanceNorm"): (
        _group_norm,
        replace(_NORM, order=("dtype", "channels_axis"), defaults={"groups": -1}),
    ),
    ("LayerNormalization", "LayerNorm"): (layers.LayerNormalization, ArgumentMap(order=("dtype", "axis"))),
    ("LSTM", "PopnnLSTM"): (layers.LSTM, _RNN),
    ("RecomputationCheckpoint",): (layers.Identity, ArgumentMap()),
    ("SerialDense",): (layers.Dense, ArgumentMap(order=("units", *_SERIAL_ARGS, "activation"), hints=_SERIAL_ARGS)),
}
_MODULES = ("ipu_tensorflow_addons.keras.layers", "tensorflow.python.ipu.keras.layers")

# Register functions that return stock Keras layers, not subclasses, so a saved model loads without `treadle run`.
for _names, (_layer, _arguments) in _LAYERS.items():
    _factory = _arguments.wrap(f"ipu_tensorflow_addons.{_names[0]}", _layer)
    provide(_factory, *(f"{module}.{name}" for module in _MODULES for name in _names))
