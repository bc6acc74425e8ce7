import keras
import numpy as np
import pytest
import torch
from keras import layers, losses

from treadle import Plan
from treadle.ipu.ipu_outfeed_queue import IPUOutfeedMode, IPUOutfeedQueue
from treadle.keras import accelerate
from treadle.keras.enqueuers import wrap_loss_in_enqueuer

X = np.arange(12, dtype="float32")[:, None]
QUIET = {"batch_size": 2, "shuffle": False, "verbose": 0}


class EnqueueInputs(layers.Layer):
    def __init__(self, queue):
        super().__init__()
        self.queue = queue

    def call(self, x):
        self.queue.enqueue({"x": x})
        return x


def heads(*gains, first=None):
    x = inputs = keras.Input((1,))
    x = first(x) if first else x
    dense = [
        layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(gain), name=f"dense_{index}")
        for index, gain in enumerate(gains)
    ]
    return keras.Model(inputs, [layer(x) for layer in dense])


def frozen(model, loss="mse", **options):
    model.compile(keras.optimizers.SGD(0.0), loss, **options)
    return model


@pytest.mark.parametrize("compile", ["off", "on"])
def test_a_layer_a_loss_and_a_metric_enqueue_every_step_of_every_replica(compile, warned):
    layer_queue, loss_queue, metric_queue = IPUOutfeedQueue(), IPUOutfeedQueue(), IPUOutfeedQueue(IPUOutfeedMode.LAST)

    def metric(target, output):
        metric_queue.enqueue([target, output.sum()])
        return output

    loss = wrap_loss_in_enqueuer(losses.MeanSquaredError, loss_queue)()
    model = frozen(heads(3, first=EnqueueInputs(layer_queue)), loss, metrics=[metric])
    plan = Plan(2, replicas=2, norm_group=2, splits=["dense_0"], recompute=True, compile=compile)
    accelerate(model, plan).fit(X, X, **QUIET)

    rows = X.reshape(3, 2, 2, 1)
    np.testing.assert_array_equal(layer_queue.dequeue()["x"].numpy(), rows)
    np.testing.assert_array_equal(loss_queue.dequeue().numpy(), 4 * rows[..., 0] ** 2)
    target, total = metric_queue.dequeue()
    np.testing.assert_array_equal(target.numpy(), rows[-1])
    assert total.tolist() == [3 * (8 + 9), 3 * (10 + 11)]
    assert ["custom code" in line for line in warned()] == [True] * (compile == "on")


def test_missing_replicas_and_samples_are_filled_with_nan(configure, scope):
    configure(2)
    queue = IPUOutfeedQueue()
    heads(1, first=EnqueueInputs(queue)).predict(X[:5], batch_size=2, verbose=0)
    np.testing.assert_array_equal(queue.dequeue()["x"][..., 0], [[[0, 1], [2, 3]], [[4, np.nan], [np.nan, np.nan]]])


def test_the_queue_drains_and_iterates(scope):
    queue = IPUOutfeedQueue(None, 0, 3)
    model = heads(1, first=EnqueueInputs(queue))
    assert not queue.enqueued
    with pytest.raises(ValueError, match="nothing has been enqueued"):
        queue.dequeue()
    model.predict(X[:4], batch_size=2, verbose=0)
    assert [step["x"].tolist() for step in queue] == [[[0], [1]], [[2], [3]]]
    assert (queue.enqueued, queue.dequeue()["x"].shape) == (True, (0, 2, 1))
    scope.run(model, [torch.ones(3, 1)])
    assert queue.dequeue()["x"].shape == (1, 3, 1)


def test_a_second_enqueue_in_a_step_is_refused(scope):
    layer = EnqueueInputs(IPUOutfeedQueue())
    with pytest.raises(ValueError, match="one enqueue in a step"):
        heads(1, first=lambda x: layer(layer(x))).predict(X, verbose=0)


def test_a_wrapped_loss_enqueues_per_sample_values_for_the_current_weights(scope):
    loss = wrap_loss_in_enqueuer(losses.MeanSquaredError, ["loss"])()
    model = heads(2)
    model.compile(keras.optimizers.SGD(0.1), loss, steps_per_execution=2)
    history = model.fit(np.float32([[1], [2], [1], [3]]), np.zeros((4, 1)), **QUIET)
    # The first gradient is 10, which takes the weight from 2 to 1.
    np.testing.assert_allclose(loss.outfeed_queue.dequeue()["loss"], [[4, 16], [1, 9]])
    assert history.history["loss"] == pytest.approx([7.5])


def test_one_loss_on_two_heads_fills_its_keys_in_the_order_of_the_outputs(scope):
    loss = wrap_loss_in_enqueuer(losses.MeanAbsoluteError, ["z", "a"])()
    history = frozen(heads(2, 5), {"dense_1": loss, "dense_0": loss}).fit(X, X, **QUIET).history
    found = loss.outfeed_queue.dequeue()
    np.testing.assert_array_equal(found["z"], X.reshape(6, 2))
    np.testing.assert_array_equal(found["a"], 4 * X.reshape(6, 2))
    assert history == {"loss": [27.5], "dense_0_loss": [5.5], "dense_1_loss": [22]}


def test_two_heads_with_different_losses_arrive_under_the_right_keys_at_every_step(configure, scope):
    configure(2)
    first = wrap_loss_in_enqueuer(losses.MeanSquaredError, ["squared"])()
    second = wrap_loss_in_enqueuer(losses.MeanAbsoluteError, ["absolute"])()
    history = frozen(heads(3, 5), {"dense_0": first, "dense_1": second}).fit(X, X, **QUIET).history
    np.testing.assert_array_equal(first.outfeed_queue.dequeue()["squared"], 4 * X.reshape(3, 2, 2) ** 2)
    np.testing.assert_array_equal(second.outfeed_queue.dequeue()["absolute"], 4 * X.reshape(3, 2, 2))
    assert history["dense_0_loss"] == pytest.approx([4 * np.mean(X**2)])


def test_a_saved_model_holds_the_plain_loss(tmp_path):
    frozen(heads(1), wrap_loss_in_enqueuer(losses.Huber, ["loss"])(delta=3.0)).save(tmp_path / "model.keras")
    loss = keras.saving.load_model(tmp_path / "model.keras").loss
    assert (type(loss), loss.get_config()["delta"]) == (losses.Huber, 3)


def test_misuse_of_the_enqueuer_raises_an_error_that_names_the_cause(scope):
    with pytest.raises(NameError, match="`call` method"):
        wrap_loss_in_enqueuer(losses.mean_squared_error, ["loss"])
    with pytest.raises(ValueError, match="a list of different names"):
        wrap_loss_in_enqueuer(losses.Huber, "loss")
    with pytest.raises(ValueError, match="2 keys, but is called 1 times"):
        frozen(heads(1), wrap_loss_in_enqueuer(losses.Huber, ["a", "b"])()).fit(X, X, **QUIET)
