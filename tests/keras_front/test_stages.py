import random

import keras
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from tests.keras_models import (
    CASES,
    CallCounter,
    TanhCounter,
    assert_same_logs,
    assert_same_weights,
    compiled,
    floats,
    labels,
)
from treadle import Plan, Trainer
from treadle.keras import accelerate, lower

X, Y = floats(16, 4), labels(16)
ORDER = ["norm", "drop", "inner", "skip", "head"]


def skip_connections():
    """The inputs skip every stage but the last, and one layer is used at both ends."""
    inputs, shared = keras.Input((4,)), layers.Dense(4, "tanh", kernel_regularizer="l2", name="shared")
    x = layers.BatchNormalization(momentum=0.5, name="norm")(shared(inputs))
    x = layers.GaussianNoise(0.1)(layers.Dropout(0.3, name="drop")(x))
    x = keras.Sequential([layers.Dense(4, activity_regularizer="l2"), layers.Activation("tanh")], name="inner")(x)
    x = layers.Add(name="skip")([shared(x), inputs])
    return keras.Model(inputs, layers.Dense(3, "softmax", name="head")(x))


def trained(**plan):
    model = accelerate(compiled(skip_connections), Plan(4, replicas=2, norm_group=2, precision="64.64", **plan))
    return model, model.fit(X, Y, epochs=2, verbose=0, validation_data=(X, Y)).history


@pytest.fixture(scope="module")
def unsplit():
    return trained()


@settings(max_examples=8)
@given(splits=st.sets(st.sampled_from(ORDER), min_size=1), recompute=st.booleans())
def test_split_and_unsplit_models_reach_the_same_weights_and_logs(unsplit, splits, recompute):
    model, history = trained(splits=sorted(splits, key=ORDER.index), recompute=recompute)
    assert_same_weights(model, unsplit[0], 1e-9)
    assert_same_logs(history, unsplit[1], 1e-6)


@pytest.mark.parametrize(("recompute", "expected"), [(False, 8), (True, 12)])
def test_fit_recomputes_the_layers_before_the_last_split(recompute, expected):
    early, late = CallCounter(), CallCounter(name="late")
    model = compiled(lambda: keras.Sequential([keras.Input((4,)), layers.Dense(3), early, late, layers.Softmax()]))
    accelerate(model, Plan(4, splits=["late"], recompute=recompute, compile="off")).fit(X, Y, verbose=0)
    early.runs = late.runs = 0  # Keras has also run them to find shapes.
    with TanhCounter() as tanh:
        model.fit(X, Y, verbose=0)
    assert [early.runs, late.runs, tanh.runs] == [4, 4, expected]


def test_a_recomputed_layer_draws_from_python_and_numpy_once():
    class Noise(layers.Layer):
        def call(self, x):
            return keras.ops.sin(x * random.random() * np.random.rand())

    def fitted(**plan):
        model = compiled(
            lambda: keras.Sequential([keras.Input((4,)), layers.Dense(3), Noise(), layers.Softmax(name="end")])
        )
        accelerate(model, Plan(4, **plan))
        keras.utils.set_random_seed(0)
        model.fit(X, Y, shuffle=False, verbose=0)
        return model

    assert_same_weights(fitted(splits=["end"], recompute=True), fitted(), 1e-6)


def test_a_stage_outputs_only_the_tensors_that_later_stages_read():
    model, outputs = skip_connections(), []
    program = lower(model)
    stages = program.make_stages(["drop", "head"])

    def spy(stage):
        return lambda values, frame: outputs.append(stage(values, frame)) or outputs[-1]

    program.make_stages = lambda splits: list(map(spy, stages))
    Trainer(program, None, torch.optim.SGD(model.parameters(), 0.1), Plan(16)).predict(X)
    assert [len(values) for values in outputs[:2]] == [2, 1]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (["skip", "norm"], "'norm' is not after 'skip'"),
        (["shared"], "'shared' is not after the start"),
        (["nrom"], "'nrom', which is not a layer of the model's graph; did you mean norm"),
    ],
)
def test_bad_splits_raise_an_error_that_names_the_layer(splits, message):
    with pytest.raises(ValueError, match=message):
        trained(splits=splits)


def test_a_subclassed_model_has_no_graph_to_split():
    with pytest.raises(ValueError, match="splits need a functional or Sequential model"):
        accelerate(compiled(CASES["subclassed"][0]), Plan(4, splits=["dense_1"])).fit(X, Y)


@pytest.mark.parametrize("recurrent", [layers.LSTM, layers.GRU])
def test_recomputation_leaves_no_dropout_mask_in_a_recurrent_layer(recurrent):
    def build():
        cell = recurrent(3, dropout=0.5, recurrent_dropout=0.5)
        head = layers.Dense(3, "softmax", name="head")
        return keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Reshape((2, 2)), cell, head])

    def fitted(**plan):
        model = accelerate(compiled(build), Plan(4, seed=1, compile="off", **plan))
        model.fit(X, Y, shuffle=False, verbose=0)
        return model

    assert_same_weights(fitted(splits=["head"], recompute=True), fitted(), 1e-6)


def test_check_numerics_names_a_moving_statistic_that_overflows():
    def build():
        return keras.Sequential([keras.Input((4,)), layers.BatchNormalization(), layers.Dense(3, "softmax")])

    model = accelerate(compiled(build), Plan(4, check_numerics=True))
    with pytest.raises(FloatingPointError, match=r"in the new value of .*moving_variance"):
        model.fit(X * 1e20, Y, verbose=0)
