"""Overridden steps, and layers that assign to their weights, against stock Keras on the whole batch."""

import keras
import numpy as np
import pytest
import torch
from keras import callbacks, layers, ops, optimizers
from torch.utils.data import DataLoader, TensorDataset

from tests.keras_front.test_fit import X, Y, fit_both
from tests.keras_models import assert_same_logs, assert_same_weights, compiled, floats, mlp
from treadle import DimensionError, Plan, Trainer, UnsupportedError
from treadle.keras import accelerate, lower

PLANS = [Plan(8), Plan(2, accumulation=2, replicas=2)]


def descend(optimizer, loss, model):
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        optimizer.apply([weight.value.grad for weight in model.trainable_weights], model.trainable_weights)


class Gan(keras.Model):
    """Two optimizers, random numbers from three generators, and no `call`."""

    def __init__(self):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        critic = [layers.SpectralNormalization(layers.Dense(3, "tanh")), layers.Dropout(0.3, seed=1), layers.Dense(1)]
        self.critic = keras.Sequential([keras.Input((4,)), *critic])
        self.noise, self.gap = keras.random.SeedGenerator(5), keras.metrics.Mean(name="gap")
        self.built = True

    def compile(self, optimizer, **_):
        super().compile(None)
        self.for_maker, self.for_critic = optimizer, optimizers.Adam(0.01)

    def train_step(self, real):
        real = real[0] if isinstance(real, list) else real
        noise = keras.random.normal((len(real), 2), seed=self.noise) + keras.random.uniform((2,))
        scores = self.critic(torch.cat([real, self.maker(noise)]), training=True).chunk(2)
        descend(self.for_critic, gap := (scores[1] - scores[0]).sigmoid().mean(), self.critic)
        descend(self.for_maker, -self.critic(self.maker(noise)).mean(), self.maker)
        self.gap.update_state(gap.detach())
        return {"gap": self.gap.result(), "samples": len(real)}


@pytest.mark.parametrize("plan", PLANS)
def test_a_gan_trains_as_in_stock_keras(plan):
    fit_both(lambda: compiled(Gan), X, None, plan, batch=8)


def test_a_step_gets_a_loaders_batches_as_they_are():
    def train(size, plan=None):
        model = accelerate(compiled(Gan), plan) if plan else compiled(Gan)
        loader = DataLoader(TensorDataset(torch.tensor(X)), size, generator=torch.Generator())
        model.fit(loader, shuffle=False, verbose=0)
        return model

    assert_same_weights(train(4, Plan(4, accumulation=2)), train(8))


class Distiller(keras.Sequential):
    def train_step(self, data):
        x, y, weights = data
        return super().train_step((x * 2, y, weights)) | {"largest": x.max()}

    def test_step(self, data):
        return super().test_step((data[0] * 2, data[1]))

    def predict_step(self, data):
        return {"twice": super().predict_step(data) * 2}


def distiller(*first):
    return compiled(lambda: Distiller([keras.Input((4,)), *(make() for make in first), *mlp().layers]))


@pytest.mark.parametrize("plan", [*PLANS, Plan(8, splits=["head"], recompute=True, check_numerics=True)])
def test_all_three_steps_match_stock_keras(plan):
    model, stock = fit_both(distiller, plan=plan, batch=8, class_weight={0: 3.0}, validation_data=(X, Y))
    assert_same_logs(*(one.evaluate(X, Y, verbose=0, return_dict=True) for one in (model, stock)))
    np.testing.assert_allclose(*(one.predict(X, verbose=0)["twice"] for one in (model, stock)), atol=1e-5)


def test_batch_callbacks_get_each_updates_logs_and_can_stop_training():
    model, seen = accelerate(distiller(), Plan(2, accumulation=2)), []

    def after(batch, logs):
        seen.append((batch, logs["largest"]))
        model.stop_training = len(seen) == 2

    options = {"shuffle": False, "verbose": 0, "callbacks": callbacks.LambdaCallback(on_train_batch_end=after)}
    model.fit(X, Y, sample_weight=np.ones(22), epochs=3, **options)
    assert seen == [(1, X[:4].max()), (3, X[4:8].max())]


def test_batch_norm_may_span_all_replicas():
    options = {"plan": Plan(4, replicas=2, norm_group=2), "batch": 8, "class_weight": {0: 2.0}}
    fit_both(lambda: distiller(layers.BatchNormalization), **options)


@pytest.mark.parametrize(("precision", "tolerance"), [("64.64", 1e-5), ("bf16.32", 0.03)])
def test_the_plans_precision_applies(precision, tolerance):
    model, stock, options = accelerate(distiller(), Plan(8, precision=precision)), distiller(), {"shuffle": False}
    for one in (model, stock):
        one.fit(X, Y, 8, class_weight={0: 2.0}, verbose=0, **options)
    assert_same_weights(model, stock, tolerance)
    assert not np.array_equal(model.get_weights()[0], stock.get_weights()[0])


def test_the_plans_seed_decides_a_steps_random_numbers_also_after_a_reload(tmp_path):
    class Noisy(keras.Sequential):
        def train_step(self, data):
            return super().train_step((data[0] + keras.random.normal(data[0].shape), data[1]))

    def train(model, seed, epochs=1):
        torch.seed()
        accelerate(model, Plan(11, seed=seed)).fit(X, Y, epochs=epochs, shuffle=False, verbose=0)
        return model

    def make():
        return compiled(lambda: Noisy([keras.Input((4,)), layers.Dropout(0.5), layers.GaussianNoise(1), mlp()]))

    whole = train(make(), 1, epochs=2)
    train(make(), 1).save_weights(tmp_path / "half.weights.h5")
    resumed = make()
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(tmp_path / "half.weights.h5")
    assert_same_weights(train(resumed, 1), whole, 0)
    assert not np.allclose(train(make(), 2, epochs=2).get_weights()[0], whole.get_weights()[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulation": 2}, "batch_normalization cannot take its statistics by norm group"),
        ({"replicas": 2}, "norm_group=replicas"),
        ({"replicas": 2, "norm_group": 2, "reduction": "sum"}, "reduction='sum'"),
        ({"loss_scale": 8}, "loss_scale=8"),
        ({"precision": "16.16"}, "precision='16.16'"),
    ],
)
def test_a_plan_without_meaning_for_a_step_is_refused_before_training(options, message):
    model = accelerate(distiller(layers.BatchNormalization), Plan(4, **options))
    with pytest.raises(UnsupportedError, match=f"Distiller overrides train_step.*{message}"):
        model.fit(X, Y, class_weight={0: 2.0}, verbose=0)
    assert model.optimizer.iterations.numpy() == 0


def test_micro_batches_of_different_shapes_cannot_be_joined():
    model = accelerate(compiled(Gan), Plan(2, accumulation=2))
    with pytest.raises(DimensionError, match=r"shapes \[\(3,\), \(4,\)\]"):
        model.fit(iter([floats(2, 4), floats(2, 3)]), verbose=0)


class Shrinking(layers.Dense):
    """Halves its own kernel in each training batch that has a large value."""

    def call(self, x, training=False):
        if training and x.max() > 50:
            self.kernel.assign(self.kernel / 2)
        return super().call(ops.tanh(x))


def spectral():
    first = layers.SpectralNormalization(layers.Dense(4, "tanh"))
    return keras.Sequential([keras.Input((4,)), first, *mlp().layers])


@pytest.mark.parametrize("plan", [*PLANS, Plan(8, compile="on"), Plan(8, splits=["head"], recompute=True)])
def test_spectral_normalization_matches_stock_keras(plan):
    fit_both(lambda: compiled(spectral), plan=plan, batch=8, validation_data=(X, Y))


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("row", [0, 9, 15, 21])
def test_a_layer_may_first_assign_to_its_weight_in_any_micro_batch(plan, row):
    x = X.copy()
    x[row] = 99

    def build():
        return keras.Sequential([keras.Input((4,)), Shrinking(3, "softmax")])

    fit_both(lambda: compiled(build), x, plan=plan, batch=8, shuffle=False)


def test_an_assignment_that_cannot_run_is_refused_and_changes_nothing():
    model = accelerate(compiled(spectral), Plan(4, accumulation=2, reduction="sum"))
    with pytest.raises(UnsupportedError, match=r"assigns to the trainable weight .*kernel.*reduction='sum'"):
        model.fit(X, Y, verbose=0)
    trainer = Trainer(lower(model), lambda y, _: y.sum(), torch.optim.SGD(model.parameters(), 1), Plan(22))
    with pytest.raises(UnsupportedError, match=r"assigns to the trainable weight .*accelerate"):
        trainer.run([(X, Y)])
    assert_same_weights(model, compiled(spectral), 0)


def test_a_layer_that_assigns_in_inference_carries_its_state_as_in_stock_keras():
    class Running(layers.Layer):
        def build(self, shape):
            self.total = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            self.total.assign_add(ops.sum(x))
            return x + self.total

    model, stock = (keras.Sequential([keras.Input((4,)), Running()]) for _ in range(2))
    ours = accelerate(model, Plan(4, replicas=2)).predict(X, verbose=0)
    np.testing.assert_allclose(ours, stock.predict(X, 4, verbose=0), atol=1e-5)
    for one in (model, stock):
        one.compile(loss="mse")
    assert model.evaluate(X, X, verbose=0) == pytest.approx(stock.evaluate(X, X, 4, verbose=0))
    assert_same_weights(model, stock)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("own_step", [False, True])
def test_always_on_dropout_draws_anew_in_each_batch_and_each_predict(seed, own_step):
    inputs = keras.Input((64,))
    model = accelerate(keras.Model(inputs, layers.Dropout(0.5)(inputs, training=True)), Plan(1, seed=seed))
    if own_step:
        model.predict_step = lambda x: model(x)
    rows = np.concatenate([model.predict(np.ones((2, 64)), verbose=0) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 4
