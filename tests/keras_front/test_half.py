"""Half precision through `fit`."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

from tests.keras_models import CASES, assert_same_weights, compiled, floats, labels, mlp
from treadle import Plan
from treadle.ipu import ALSOptimizer
from treadle.keras import accelerate

ONE = np.ones((1, 1), "float32")


def scalar(start, optimizer, policy="float32", loss="mse", **plan):
    dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(start), dtype=policy)
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(optimizer, loss)
    return accelerate(model, Plan(1, **plan))


def weight(model):
    return model.weights[0].numpy().item()


@pytest.mark.parametrize(
    ("optimizer", "options", "expected"),
    [
        (lambda: optimizers.SGD(1.0), {}, 0),
        (lambda: optimizers.SGD(1.0, loss_scale_factor=9000.0), {}, 2e-8),
        (lambda: optimizers.SGD(1.0), {"loss_scale": 9000}, 2e-8),
        (lambda: optimizers.LossScaleOptimizer(optimizers.SGD(1.0)), {}, 2e-8),
        (lambda: ALSOptimizer(optimizers.SGD(1.0), initial_loss_scaling_factor=8192), {}, 2e-8),
    ],
)
@pytest.mark.parametrize("half", [{"policy": "mixed_float16"}, {"precision": "16.32"}], ids=["policy", "plan"])
def test_a_gradient_that_underflows_is_right_with_loss_scaling(optimizer, options, expected, half):
    """The gradient is -2e-8, and float16 rounds anything below 3e-8 to zero."""
    model = scalar(0, optimizer(), **half, **options)
    history = model.fit(ONE, ONE * 1e-8, verbose=0)
    assert weight(model) == pytest.approx(expected, rel=1e-3, abs=0)
    assert history.history["loss"] == pytest.approx([1e-16], rel=1e-3, abs=0)


def test_a_dynamic_scale_skips_and_recovers_as_in_stock_keras():
    def make():
        optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 2.0**20, dynamic_growth_steps=3)
        return compiled(lambda: mlp(dtype="mixed_float16"), lambda: optimizer)

    stock, model, x, y = make(), accelerate(make(), Plan(4)), floats(64, 4), labels(64)
    stock.fit(x, y, batch_size=4, verbose=0)
    history = model.fit(x, y, verbose=0)

    assert history.skipped_updates == 16 - stock.optimizer.iterations.numpy() > 0
    assert model.optimizer.dynamic_scale.numpy() == stock.optimizer.dynamic_scale.numpy()
    assert_same_weights(model, stock, 1e-3)


def test_automatic_loss_scaling_grows_to_its_limit_and_is_saved(tmp_path):
    model = scalar(0, ALSOptimizer("sgd", 1, update_frequency=2, increase_factor=4, max_loss_scaling_factor=32))
    model.fit(ONE, ONE, epochs=4, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = accelerate(keras.saving.load_model(tmp_path / "model.keras"), Plan(1))
    assert loaded.optimizer.dynamic_scale.numpy() == 16
    loaded.fit(ONE, ONE, epochs=4, verbose=0)
    assert loaded.optimizer.dynamic_scale.numpy() == 32


@pytest.mark.parametrize("half", [{"policy": "float16"}, {"precision": "16.16"}], ids=["policy", "plan"])
@pytest.mark.parametrize(("rounding", "expected", "spread"), [(False, 1000, 0), (True, 980, 10)])
def test_small_updates_of_a_float16_weight_survive_only_with_stochastic_rounding(half, rounding, expected, spread):
    """Near 1000, float16 values are 0.5 apart. 200 updates of 0.1 give 980, with a standard deviation of 2.8."""
    optimizer = optimizers.SGD(0.1, weight_decay=0.0)
    model = scalar(1000, optimizer, loss=lambda _, output: output, stochastic_rounding=rounding, **half)
    model.fit(np.ones((200, 1)), np.ones((200, 1)), verbose=0)
    assert model.weights[0].dtype == "float16"
    assert weight(model) == pytest.approx(expected, abs=spread)


@pytest.mark.parametrize("precision", ["bf16.32", "16.32", "16.16"])
@pytest.mark.parametrize("case", ["cnn", "transformer"])
def test_half_precision_stays_close_to_float32(case, precision):
    build, options, x, y = CASES[case]
    losses = []
    for one in (precision, "32.32"):
        model = accelerate(compiled(build, lambda: optimizers.Adam(0.01), **options), Plan(8, precision=one))
        losses.append(model.fit(x, y, epochs=3, verbose=0).history["loss"])
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=0.02)


class Block(layers.Layer):
    def __init__(self, function):
        super().__init__(name="block")
        self.inner = layers.Lambda(function, name="culprit")

    def call(self, x):
        return self.inner(x) + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.log(x - 9), "a NaN began in .*culprit"),
        (lambda x: 8 / (x * 0), "an infinity .* began in .*culprit"),
        (lambda x: ops.cast(x * 0 + 65504, "float16") * 10, r"an infinity \(float16 overflow.* in .*culprit"),
        (lambda x: ops.sqrt(x * 0), "began in the gradient of .*culprit"),
    ],
)
def test_a_floating_point_check_names_the_layer(function, message):
    model = compiled(lambda: keras.Sequential([*mlp().layers, Block(function), layers.Dense(3, "softmax")]))
    with pytest.raises(FloatingPointError, match=message):
        accelerate(model, Plan(4, check_numerics=True)).fit(floats(4, 4), labels(4), verbose=0)


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="computes in bfloat16, but the model's dtype policy uses float16"):
        scalar(0, "sgd", "mixed_float16", precision="bf16.32").fit(ONE, ONE)
    with pytest.raises(ValueError, match="loss_scale=8, but the optimizer loss_scale_factor=4"):
        scalar(0, optimizers.SGD(loss_scale_factor=4.0), loss_scale=8).fit(ONE, ONE, verbose=0)


def test_moving_statistics_of_a_float16_model_reach_their_target():
    model = keras.Sequential([keras.Input((1,)), layers.BatchNormalization(momentum=0.98)])
    model.compile(optimizers.SGD(0.0), "mse")
    x = np.tile(np.float32([[-390], [410]]), (400, 1))
    accelerate(model, Plan(2, precision="16.16")).fit(x, x * 0, shuffle=False, verbose=0)

    np.testing.assert_allclose([w.item() for w in model.get_weights()[2:]], [10, 160_000], rtol=1e-3)
    for output in (model.predict(x[:2], verbose=0), model(x[:2]).detach()):
        np.testing.assert_allclose(output, [[-1], [1]], rtol=1e-2)


def test_a_16_bit_model_resumes_to_the_bit(tmp_path):
    def make():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), layers.Dense(2), layers.BatchNormalization(), layers.Dense(1)])
        model.compile(optimizers.Adam(0.01), "mse")
        return accelerate(model, plan)

    plan, x, options = Plan(4, precision="16.16"), np.float32([[1], [2], [4], [3]]), {"verbose": 0, "shuffle": False}
    whole, half = make(), make()
    whole.fit(x, x / 100, epochs=4, **options)
    half.fit(x, x / 100, epochs=2, **options)
    half.save(tmp_path / "half.keras")
    resumed = accelerate(keras.saving.load_model(tmp_path / "half.keras"), plan)
    resumed.fit(x, x / 100, epochs=2, **options)
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())


def test_optimizer_state_that_is_known_only_in_16_bits_is_refused():
    model = scalar(1, optimizers.Adam(), "float16")
    model.train_on_batch(ONE, ONE * 2)
    with pytest.raises(ValueError, match="state is 16-bit"):
        model.fit(ONE, ONE * 2, verbose=0)
