"""A masked or weighted loss gives stock Keras's result for the global batch, however the plan cuts that."""

import keras
import numpy as np
import pytest
from keras import layers, losses

from tests.keras_models import assert_same_logs, assert_same_weights
from treadle import Plan
from treadle.keras import accelerate

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(1, 7, (20, 5)) * (np.arange(5) < RANDOM.integers(1, 6, (20, 1)))
TOKENS[2:4] = 0
WEIGHTS = RANDOM.uniform(0, 3, TOKENS.shape).astype(np.float32)


def tagger(mask_zero, options):
    keras.utils.set_random_seed(0)
    head = layers.Dense(7, "softmax", kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(7, 4, mask_zero=mask_zero), head])
    model.compile(keras.optimizers.SGD(0.5), losses.SparseCategoricalCrossentropy(**options), metrics=["accuracy"])
    return model


@pytest.mark.parametrize(
    ("mask_zero", "options", "weights", "plan"),
    [
        (True, {}, None, Plan(2, accumulation=4)),
        (True, {}, WEIGHTS, Plan(2, replicas=4, norm_group=2)),
        (False, {"ignore_class": 0}, None, Plan(2, accumulation=2, replicas=2)),
        (True, {"reduction": "mean_with_sample_weight"}, WEIGHTS, Plan(2, accumulation=4)),
        pytest.param(True, {}, None, Plan(2, accumulation=4, compile="on"), marks=pytest.mark.long),
    ],
)
def test_weights_history_and_scores_match_stock_keras(mask_zero, options, weights, plan):
    data = {"x": TOKENS, "y": np.roll(TOKENS, 1, 1), "sample_weight": weights, "verbose": 0}
    stock, model = tagger(mask_zero, options), accelerate(tagger(mask_zero, options), plan)
    expected = stock.fit(**data, batch_size=8, epochs=2, shuffle=False)
    assert_same_logs(model.fit(**data, epochs=2, shuffle=False).history, expected.history)
    assert_same_weights(model, stock)
    assert_same_logs(model.evaluate(**data, return_dict=True), stock.evaluate(**data, batch_size=8, return_dict=True))


def test_a_summed_loss_needs_a_plan_that_sums():
    with pytest.raises(ValueError, match=r"Plan\(reduction='sum'\)"):
        accelerate(tagger(True, {"reduction": "sum"}), Plan(2, accumulation=4)).fit(TOKENS, TOKENS, verbose=0)
