"""Small Keras models with smooth activations, data for them, and assertions that compare them with stock Keras."""

import keras
import numpy as np
import torch
from keras import layers, ops
from torch.utils._python_dispatch import TorchDispatchMode


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def labels(count, classes=3, seed=0):
    return np.random.default_rng(seed).integers(classes, size=count)


class TanhCounter(TorchDispatchMode):
    runs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.runs += func is torch.ops.aten.tanh.default
        return func(*args, **kwargs or {})


class CallCounter(layers.Layer):
    """Counts how often it is called. Its gradient needs its output, so a recomputed stage must compute that again."""

    runs = 0

    def call(self, x):
        self.runs += 1
        return keras.ops.tanh(x)


def mlp(**options):
    hidden = layers.Dense(5, "tanh", name="hidden", **options)
    return keras.Sequential([keras.Input((4,)), hidden, layers.Dense(3, "softmax", name="head")])


def cnn():
    return keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            layers.Conv2D(4, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.8),
            layers.Activation("tanh"),
            layers.AveragePooling2D(2),
            layers.Flatten(),
            layers.Dense(3, "softmax"),
        ]
    )


def lstm():
    tokens = keras.Input((5,), dtype="int32")
    return keras.Sequential(
        [tokens, layers.Embedding(7, 4, mask_zero=True), layers.LSTM(4), layers.Dense(3, "softmax")]
    )


def transformer():
    x = inputs = keras.Input((5, 4))
    # No biases: the key bias has a true gradient of zero, and Adam would amplify the rounding error in it.
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2, use_bias=False)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(4)(layers.Dense(8, "gelu")(x)))
    return keras.Model(inputs, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))


def two_headed():
    """Two inputs through a shared, nested encoder."""
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    encoder = keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh"), layers.Dense(4, "tanh")], name="encoder")
    both = layers.Concatenate(name="both")([encoder(left), encoder(right)])
    return keras.Model(
        [left, right], [layers.Dense(3, "softmax", name="kind")(both), layers.Dense(1, name="size")(both)]
    )


class Subclassed(keras.Model):
    """An unbuilt model that adds a weight, a loss and a metric itself."""

    def __init__(self):
        super().__init__()
        self.gain = self.add_weight((), "ones")
        self.hidden, self.norm, self.head = (
            layers.Dense(5, use_bias=False),
            layers.BatchNormalization(),
            layers.Dense(3),
        )
        self.spread = keras.metrics.Mean(name="spread")

    def call(self, x, training=False):
        x = ops.tanh(self.norm(self.hidden(x), training=training))
        self.add_loss(0.1 * ops.mean(x**2))
        self.spread.update_state(ops.std(x))
        return ops.softmax(self.gain * self.head(x))


CLASSIFY = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
HEADS = {
    "loss": {"kind": "sparse_categorical_crossentropy", "size": "huber"},
    "loss_weights": {"kind": 1.0, "size": 0.3},
    "metrics": {"kind": ["accuracy"], "size": ["mae"]},
}
_tokens = (1 + labels((22, 5), 6)) * (np.arange(5) <= labels((22, 1), 5))
CASES = {
    "mlp": (mlp, CLASSIFY, floats(22, 4), labels(22)),
    "cnn": (cnn, CLASSIFY, floats(22, 6, 6, 2), labels(22)),
    "lstm": (lstm, CLASSIFY, _tokens, labels(22)),
    "transformer": (transformer, CLASSIFY, floats(22, 5, 4), labels(22)),
    "two_headed": (two_headed, HEADS, [floats(22, 4), floats(22, 4, seed=1)], [labels(22), floats(22, 1)]),
    "subclassed": (Subclassed, CLASSIFY, floats(22, 4), labels(22)),
}


def compiled(build, optimizer=lambda: keras.optimizers.SGD(0.1, momentum=0.9), **options):
    """Build and compile a model, with the same initial weights and metric names on every call."""
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    model = build()
    model.compile(optimizer(), **options or CLASSIFY)
    return model


def assert_same_weights(model, expected, tolerance=1e-5):
    for variable, other in zip(model.weights, expected.weights, strict=True):
        np.testing.assert_allclose(variable.numpy(), other.numpy(), atol=tolerance, rtol=0, err_msg=variable.path)


def assert_same_logs(logs, expected, tolerance=1e-5):
    assert list(logs) == list(expected)
    for key in expected:
        np.testing.assert_allclose(logs[key], expected[key], atol=tolerance, rtol=tolerance, err_msg=key)
