"""Aliases for Keras 2's module paths, such as `tf.keras` and `keras.layers.experimental.preprocessing`."""

import sys

import keras
from keras._tf_keras import keras as legacy_keras

from treadle.compat.names import explain_missing_attributes, find, provide, provide_from

provide(keras, "tf.keras", "tf.python.keras")
provide_from(keras, ("initializers", "losses", "metrics", "optimizers"), "tf")

for _name in ("losses", "metrics", "preprocessing.image", "preprocessing.sequence", "preprocessing.text"):
    _module = sys.modules[f"{legacy_keras.__name__}.{_name}"]
    _present = dir(find(f"keras.{_name}"))
    # Add the Keras 2 names that Keras 3 exports only for its TensorFlow backend. They work without TensorFlow.
    provide_from(_module, [n for n in vars(_module) if n[0] != "_" and n not in _present], f"keras.{_name}")

_RANDOM = [f"Random{name}" for name in ("Contrast", "Crop", "Flip", "Rotation", "Translation", "Zoom")]
_PREPROCESSING = ("CenterCrop", "Normalization", "Rescaling", "Resizing", *_RANDOM)
provide_from(keras.layers, _PREPROCESSING, "keras.layers.experimental.preprocessing")
provide_from(keras.mixed_precision, ("Policy", "global_policy"), "keras.mixed_precision.experimental")
provide(keras.mixed_precision.set_global_policy, "keras.mixed_precision.experimental.set_policy")
provide(keras.optimizers.schedules.CosineDecay, "keras.experimental.CosineDecay")
provide(keras.Input, "keras.engine.input_layer.Input")
provide(keras.Layer, "keras.engine.base_layer.Layer")
for _name, _file in {"Adam": "adam", "RMSprop": "rmsprop", "SGD": "gradient_descent"}.items():
    provide_from(keras.optimizers, [_name], f"keras.optimizer_v2.{_file}")

for _name, _module in list(sys.modules.items()):
    if _name.partition(".")[0] == "keras" and not _name.startswith(("keras.src", "keras._")):
        explain_missing_attributes(_module)
