"""Where Keras 2 kept things."""

import sys

import keras
from keras._tf_keras import keras as older

from treadle.compat.names import explain_missing, find, provide, provide_from

provide(keras, "tf.keras", "tf.python.keras")
provide_from(keras, ("initializers", "losses", "metrics", "optimizers"), "tf")

for _name in ("losses", "metrics", "preprocessing.image", "preprocessing.sequence", "preprocessing.text"):
    _module = sys.modules[f"{older.__name__}.{_name}"]
    _present = dir(find(f"keras.{_name}"))
    # Keras 3 still ships these, for its TensorFlow backend. They need no TensorFlow.
    provide_from(_module, [n for n in vars(_module) if n[0] != "_" and n not in _present], f"keras.{_name}")

_PREPROCESSING = ("CenterCrop", "Normalization", "Rescaling", "Resizing")
_RANDOM = ("Contrast", "Crop", "Flip", "Rotation", "Translation", "Zoom")
provide_from(
    keras.layers, (*_PREPROCESSING, *(f"Random{name}" for name in _RANDOM)), "keras.layers.experimental.preprocessing"
)
provide_from(keras.mixed_precision, ("Policy", "global_policy"), "keras.mixed_precision.experimental")
provide(keras.mixed_precision.set_global_policy, "keras.mixed_precision.experimental.set_policy")
provide(keras.optimizers.schedules.CosineDecay, "keras.experimental.CosineDecay")
provide(keras.Input, "keras.engine.input_layer.Input")
provide(keras.Layer, "keras.engine.base_layer.Layer")
for _name, _file in {"Adam": "adam", "RMSprop": "rmsprop", "SGD": "gradient_descent"}.items():
    provide_from(keras.optimizers, [_name], f"keras.optimizer_v2.{_file}")

for _name, _module in list(sys.modules.items()):
    if _name.partition(".")[0] == "keras" and not _name.startswith(("keras.src", "keras._")):
        explain_missing(_module)
