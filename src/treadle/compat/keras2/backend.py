"""The common functions of `keras.backend`, which custom losses and layers import as `K`."""

from typing import Any

import keras
import numpy as np

from treadle.compat import tensors
from treadle.compat.names import find, provide
from treadle.compat.ops import arrays, maths, nn  # noqa: F401  # Importing them registers the `tf` names used below.

tf = find("tensorflow")


def _reduction(reduce: Any) -> Any:
    return lambda x, axis=None, keepdims=False: reduce(x, axis, keepdims)


def _bool_to_float(x: Any) -> Any:
    return tf.cast(x, keras.config.floatx()) if tf.bool == x.dtype else x


_SAME_AS_TF_MATH = (
    *("abs", "cos", "equal", "exp", "greater", "greater_equal", "l2_normalize", "less", "less_equal", "log", "maximum"),
    *("minimum", "not_equal", "pow", "round", "sigmoid", "sign", "sin", "softplus", "square", "tanh"),
)
_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(tf.math, name) for name in _SAME_AS_TF_MATH},
    **{name: getattr(tf, name) for name in ("cast", "one_hot", "ones_like", "reshape", "stack", "stop_gradient")},
    **{name: getattr(tf, name) for name in ("squeeze", "tile", "transpose", "zeros_like")},
    **{name: _reduction(getattr(tf, f"reduce_{name}")) for name in ("all", "any", "max", "min", "prod", "sum")},
    "argmax": lambda x, axis=-1: tf.argmax(x, axis),
    "argmin": lambda x, axis=-1: tf.argmin(x, axis),
    "clip": lambda x, min_value, max_value: keras.ops.clip(x, min_value, max_value),
    "concatenate": lambda tensors, axis=-1: tf.concat(tensors, axis),
    "constant": lambda value, dtype=None, shape=None: tf.constant(value, dtype or keras.config.floatx(), shape),
    "dot": lambda x, y: keras.ops.dot(x, y),
    "eval": lambda x: np.array(x)[()],
    "expand_dims": lambda x, axis=-1: tf.expand_dims(x, axis),
    "flatten": lambda x: tf.reshape(x, [-1]),
    "get_value": lambda x: np.array(x)[()],
    "int_shape": lambda x: tuple(x.shape),
    "mean": lambda x, axis=None, keepdims=False: tf.reduce_mean(_bool_to_float(x), axis, keepdims),
    "ndim": lambda x: len(x.shape),
    "permute_dimensions": lambda x, pattern: tf.transpose(x, pattern),
    "relu": lambda x, alpha=0.0, max_value=None, threshold=0.0: keras.activations.relu(x, alpha, max_value, threshold),
    "set_value": lambda x, value: x.assign(value),
    "softmax": lambda x, axis=-1: tf.nn.softmax(x, axis),
    "sqrt": lambda x: tf.sqrt(tf.maximum(x, 0)),
    "std": _reduction(tf.math.reduce_std),
    "var": _reduction(tf.math.reduce_variance),
    "variable": lambda value, dtype=None, name=None: tensors.Variable(
        value, dtype=dtype or keras.config.floatx(), name=name
    ),
}
for _name, _function in _FUNCTIONS.items():
    provide(_function, f"keras.backend.{_name}")
