import random

import numpy as np
import pytest
import tensorflow as tf
import torch
from model.model_factory import ModelFactory
from model.toy_model import ToyModel
from tensorflow.python import ipu

from treadle import Plan, Trainer
from treadle.keras import lower

# The predictions that Graphcore's tests expect.
RESNETS = {
    "resnet18": [0.5110175, 0.48898253],
    "resnet34": [0.3269672, 0.67303276],
    "resnet50": [0.45950672, 0.54049337],
}
TOY = [
    *(0.08292384, 0.05735856, 0.27028584, 0.2666999, 0.02177826),
    *(0.01853362, 0.06498592, 0.04272136, 0.15957771, 0.015135),
]
TENS = np.full((1, 32, 32, 3), 10.0)


def predictions(model, x):
    trainer = Trainer(lower(model), None, torch.optim.SGD(model.parameters()), Plan(1))
    return model.predict(x, verbose=0)[0], trainer.predict(x).numpy()[0]


@pytest.mark.parametrize("name", RESNETS)
def test_a_resnet_predicts_what_graphcores_does(name):
    tf.random.set_seed(1)
    model = ModelFactory.create_model(model_name=name, input_shape=(32, 32, 3), classes=2)
    np.testing.assert_array_equal(predictions(model, TENS * 0), 0.5)
    np.testing.assert_allclose(predictions(model, TENS), [RESNETS[name]] * 2, rtol=1e-5)


@pytest.mark.parametrize("build", [ToyModel, lambda **options: ModelFactory.create_model("toy_model", **options)])
def test_the_toy_model_predicts_what_graphcores_does(build):
    tf.random.set_seed(1)
    model = build(input_shape=(32, 32, 3), classes=10, weights=None)
    np.testing.assert_allclose(predictions(model, TENS), [TOY] * 2, rtol=1e-5)


@pytest.mark.parametrize("run", [lambda f: f(), ipu.ipu_strategy.IPUStrategy().run])
def test_a_seed_repeats_shuffling_augmentation_and_dropout(run):
    def weights(seed):
        tf.random.set_seed(seed)
        data = tf.data.Dataset.range(8).shuffle(8).map(lambda n: (tf.random.normal([4]), n)).batch(2)
        model = tf.keras.Sequential([tf.keras.layers.Dropout(0.5), tf.keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile("sgd", "mse")
        model.fit(data, epochs=2, verbose=0)
        return model.weights[0].numpy().tobytes()

    first, again, *others = (run(lambda seed=seed: weights(seed)) for seed in (3, 3, 4, None, None))
    assert first == again
    assert len({first, *others}) == 4


def test_a_seed_leaves_python_and_numpy_alone():
    before = random.getstate(), np.random.get_state()[1].tobytes()
    tf.random.set_seed(1)
    tf.keras.Sequential([tf.keras.layers.Dense(1, input_dim=1), tf.keras.layers.Dropout(0.5)])
    assert (random.getstate(), np.random.get_state()[1].tobytes()) == before


def test_keras_set_random_seed_also_sets_the_tensorflow_seed():
    tf.keras.utils.set_random_seed(1)
    np.testing.assert_allclose(ToyModel().predict(TENS, verbose=0)[0], TOY, rtol=1e-5)


@pytest.mark.parametrize(
    ("sample", "mean", "deviation", "bound"),
    [
        (lambda shape: tf.random.uniform(shape, -1, 3), 1, 4 / 12**0.5, 3),
        (lambda shape: tf.random.uniform(shape, 1, 4, tf.int32), 2, (2 / 3) ** 0.5, 3),
        (lambda shape: tf.random.normal(shape, 1, 2), 1, 2, 20),
        (tf.random.truncated_normal, 0, 0.8796, 2),
        (lambda shape: tf.nn.dropout(tf.ones(shape), 0.75), 1, 3**0.5, 4),
    ],
)
def test_random_operations_in_a_tf_function_have_the_right_distribution(sample, mean, deviation, bound):
    tf.random.set_seed(0)
    values = tf.function(sample)([100_000]).numpy()
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.02)
    assert np.abs(values).max() <= bound
