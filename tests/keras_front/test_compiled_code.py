"""Stock Keras code is compiled and follows changed settings. Custom code runs uncompiled, so it follows anything."""

import keras
import pytest
from keras import layers

from tests.keras_models import assert_same_weights, compiled, floats, labels
from treadle import Plan
from treadle.engine.compile import StockGuards
from treadle.keras import accelerate, lower

GAIN = 1.0
X, Y = floats(8, 4), labels(8)


def scale(x):
    return x * GAIN


class Scale(layers.Layer):
    def call(self, x):
        return scale(x)


class ScaleOperation(keras.Operation):
    def call(self, x):
        return scale(x)

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape)


def around(middle, **options):
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(3, "softmax", **options)(middle(layers.Dense(4)(inputs))))


def scaled_loss(target, output):
    return scale(keras.losses.sparse_categorical_crossentropy(target, output))


CUSTOM = {
    "Scale": lambda: compiled(lambda: around(Scale())),
    "ScaleOperation": lambda: compiled(lambda: around(ScaleOperation())),
    "scale": lambda: compiled(lambda: around(keras.Sequential([layers.Lambda(scale)]))),
    "<lambda>": lambda: compiled(lambda: around(layers.ReLU(), bias_regularizer=lambda x: scale(keras.ops.sum(x)))),
    "scaled_loss": lambda: compiled(lambda: around(layers.ReLU()), loss=scaled_loss),
}


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_code_runs_uncompiled_and_sees_a_changed_global(name, monkeypatch, warned):
    model, stock = accelerate(CUSTOM[name](), Plan(4, compile="on")), CUSTOM[name]()
    for gain in (1.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        model.fit(X, Y, shuffle=False, verbose=0)
        stock.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(model, stock)
    (line,) = warned()
    assert f"custom code, which may read any Python value: {name} " in f"{line} "


@pytest.mark.long
def test_a_custom_constraint_leaves_only_the_optimizer_step_uncompiled(monkeypatch, warned):
    def make():
        return compiled(lambda: around(layers.ReLU(), kernel_constraint=lambda w: keras.ops.minimum(w, 0.5 / GAIN)))

    model, stock = accelerate(make(), Plan(4, compile="on")), make()
    for gain in (1.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        model.fit(X, Y, shuffle=False, verbose=0)
        stock.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(model, stock)
    assert [line.partition(":")[0] for line in warned()] == ["the optimizer step runs uncompiled"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[1], "trainable", False),
        lambda model: setattr(model.layers[1], "activation", keras.activations.tanh),
        lambda model: setattr(model.layers[2], "negative_slope", 0.5),
        lambda model: setattr(model.layers[2], "dtype_policy", "mixed_bfloat16"),
        lambda model: setattr(model.layers[3].kernel.regularizer, "l2", 0.5),
    ],
)
def test_a_changed_setting_of_a_stock_layer_fails_the_guard_but_a_call_does_not(change):
    model = around(layers.LeakyReLU(), kernel_regularizer="l2")
    guard = StockGuards(lower(model).guarded).capture([], list)
    model(X, training=True)
    assert guard.holds()
    change(model)
    assert not guard.holds()
