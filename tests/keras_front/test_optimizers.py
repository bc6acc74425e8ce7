"""SGDW, LARS and L2 regularization against their formulas in NumPy."""

import keras
import numpy as np
import pytest
import torch
from keras import optimizers

from tests.keras_models import assert_same_weights, compiled, floats, labels, mlp
from treadle import Plan
from treadle.keras import accelerate
from treadle.keras.optimizers import LARS, SGDW, add_l2_regularization

X, Y = floats(24, 4), labels(24)
DECAY = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
OPTIMIZERS = {
    "sgdw": lambda: SGDW(0.05, 0.1, momentum=0.9),
    "sgdw_on_a_schedule": lambda: SGDW(DECAY, DECAY),
    "lars": lambda: LARS(1, 0.8, weight_decay=0.1, eeta=0.05),
    "l2_adam": lambda: add_l2_regularization(optimizers.Adam, 0.2)(0.01, beta_1=0.5),
    "l2_lars": lambda: add_l2_regularization(LARS, 0.2)(1, eeta=0.05),
}


def stepped(optimizer, start, gradients, name="kernel"):
    variable = keras.Variable(np.float32(start), name=name)
    for gradient in gradients:
        optimizer.apply_gradients([(torch.tensor(np.float32(gradient)), variable)])
    return variable.numpy()


def test_with_a_zero_gradient_a_weight_shrinks_by_the_decay_or_the_l2_term():
    assert stepped(SGDW(weight_decay=0.1), [[1]], [[[0]]]) == np.float32(0.9)
    regularized = add_l2_regularization(SGDW, 0.1)(weight_decay=0, learning_rate=1.0)
    assert stepped(regularized, [[1]], [[[0]]]) == np.float32(0.9)


def test_sgdw_does_not_multiply_its_decay_by_the_rate():
    w, v, gradients = floats(3), 0, floats(4, 3, seed=1)
    actual = stepped(SGDW(DECAY, 0.3, momentum=0.5), w, gradients)
    for step, g in enumerate(gradients):
        v = 0.5 * v - 0.3 * g
        w = w - 0.1 * 0.5**step * w + v
    np.testing.assert_allclose(actual, w, atol=1e-6)


@pytest.mark.parametrize(("name", "start"), [("kernel", floats(3)), ("kernel", np.zeros(3)), ("gamma", floats(3))])
def test_lars_follows_its_formula(name, start):
    w, v, gradients = start, 0, floats(4, 3, seed=1)
    actual = stepped(LARS(0.5, 0.8, weight_decay=0.2, eeta=0.1), w, gradients, name)
    for g in gradients:
        weight_norm, decay = np.linalg.norm(w), 0.2 if name == "kernel" else 0
        q = 0.1 * weight_norm / (np.linalg.norm(g) + decay * weight_norm + 1e-7) if weight_norm and decay else 1
        v = 0.8 * v + 0.5 * q * (g + decay * w)
        w = w - v
    np.testing.assert_allclose(actual, w, atol=1e-6)


@pytest.mark.parametrize("base_class", [optimizers.SGD, optimizers.Adam, optimizers.RMSprop, optimizers.Lamb])
def test_l2_equals_a_penalty_on_every_weight_whatever_the_loss_scale(base_class):
    def penalized():
        model = mlp()
        for variable in model.weights:
            variable.regularizer = keras.regularizers.L2(0.2 / 2)
        return model

    stock = compiled(penalized, lambda: base_class(0.01, clipnorm=0.3))
    model = compiled(mlp, lambda: add_l2_regularization(base_class, 0.2)(0.01, clipnorm=0.3, loss_scale_factor=128.0))
    for each in (stock, model):
        each.fit(X, Y, batch_size=4, verbose=0)
    assert_same_weights(model, stock)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_with_a_save_and_load_in_between_matches_stock_fit(name, tmp_path):
    options = {"shuffle": False, "verbose": 0}
    stock = compiled(mlp, OPTIMIZERS[name])
    stock.fit(X, Y, batch_size=8, epochs=2, **options)

    model = accelerate(compiled(mlp, OPTIMIZERS[name]), Plan(4, replicas=2))
    model.fit(X, Y, **options)
    model.save(tmp_path / "model.keras")
    loaded = accelerate(keras.saving.load_model(tmp_path / "model.keras"), Plan(4, accumulation=2))
    loaded.fit(X, Y, **options)

    assert type(loaded.optimizer) is type(stock.optimizer)
    assert_same_weights(loaded, stock)
