"""`tensorflow_addons.optimizers.SGDW`, and the layers of `ipu_tensorflow_addons` that have a Keras equal."""

from dataclasses import replace

from keras import layers

from treadle.compat.keras2.spelling import Spelling
from treadle.compat.names import provide
from treadle.keras.optimizers import SGDW

provide(SGDW, "tensorflow_addons.optimizers.SGDW")

_POPNN = ("available_memory_proportion_bwd", "available_memory_proportion_fwd", "options", "options_bwd")
_RNN = Spelling(hints=(*_POPNN, "partials_dtype"), renamed={"dropout_seed": "seed"})
_NORM = Spelling(renamed={"channels_axis": "axis"}, only={"strided_channel_grouping": False})
_SERIAL = ("serialization_factor", "serialization_dimension")

_LAYERS = {
    ("AssumeEqualAcrossReplicas",): (layers.Identity, Spelling(order=("inplace",), hints=("inplace",))),
    ("Dense",): (layers.Dense, Spelling()),
    ("Dropout",): (layers.Dropout, Spelling(hints=("ref",))),
    ("Embedding",): (layers.Embedding, Spelling(hints=("serialization_factor",))),
    ("GroupNormalization", "GroupNorm"): (
        layers.GroupNormalization,
        replace(_NORM, order=("dtype", "groups", "channels_axis"), defaults={"groups": 2}),
    ),
    ("GRU", "PopnnGRU"): (layers.GRU, _RNN),
    ("InstanceNormalization", "InstanceNorm"): (
        layers.GroupNormalization,
        replace(_NORM, order=("dtype", "channels_axis"), defaults={"groups": -1}),
    ),
    ("LayerNormalization", "LayerNorm"): (layers.LayerNormalization, Spelling(order=("dtype", "axis"))),
    ("LSTM", "PopnnLSTM"): (layers.LSTM, _RNN),
    ("RecomputationCheckpoint",): (layers.Identity, Spelling()),
    ("SerialDense",): (layers.Dense, Spelling(order=("units", *_SERIAL, "activation"), hints=_SERIAL)),
}
_MODULES = ("ipu_tensorflow_addons.keras.layers", "tensorflow.python.ipu.keras.layers")

# Each is a function that returns the stock layer, so a saved model needs none of these names.
for _names, (_layer, _spelling) in _LAYERS.items():
    _make = _spelling.wrap(f"ipu_tensorflow_addons.{_names[0]}", _layer)
    provide(_make, *(f"{module}.{name}" for module in _MODULES for name in _names))
