"""`tensorflow_addons.optimizers.SGDW`, and the layers of `ipu_tensorflow_addons` that have a Keras equivalent."""

from dataclasses import replace

from keras import layers

from treadle.compat.keras2.patching import ArgumentMap
from treadle.compat.names import provide
from treadle.keras.optimizers import SGDW

provide(SGDW, "tensorflow_addons.optimizers.SGDW")

_POPNN_HINTS = ("available_memory_proportion_bwd", "available_memory_proportion_fwd", "options", "options_bwd")
_RNN = ArgumentMap(hints=(*_POPNN_HINTS, "partials_dtype"), renamed={"dropout_seed": "seed"})
_NORM = ArgumentMap(renamed={"channels_axis": "axis"}, only={"strided_channel_grouping": False})
_SERIAL_ARGS = ("serialization_factor", "serialization_dimension")

_LAYERS = {
    ("AssumeEqualAcrossReplicas",): (layers.Identity, ArgumentMap(order=("inplace",), hints=("inplace",))),
    ("Dense",): (layers.Dense, ArgumentMap()),
    ("Dropout",): (layers.Dropout, ArgumentMap(hints=("ref",))),
    ("Embedding",): (layers.Embedding, ArgumentMap(hints=("serialization_factor",))),
    ("GroupNormalization", "GroupNorm"): (
        layers.GroupNormalization,
        replace(_NORM, order=("dtype", "groups", "channels_axis"), defaults={"groups": 2}),
    ),
    ("GRU", "PopnnGRU"): (layers.GRU, _RNN),
    ("InstanceNormalization", "InstanceNorm"): (
        layers.GroupNormalization,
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
