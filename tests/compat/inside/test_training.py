import random
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from ipu_tensorflow_addons.keras import layers as addons
from tensorflow import keras
from tensorflow.python import ipu
from tensorflow.python.ipu import ipu_infeed_queue, ipu_outfeed_queue, loops

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = X.sum(1, keepdims=True)


@pytest.fixture
def strategy():
    tf.random.set_seed(0)
    with ipu.ipu_strategy.IPUStrategy().scope() as strategy:
        yield strategy
    ipu.config.IPUConfig().configure_ipu_system()


def select_ipus(ipus):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    ipu.config.configure_ipu_system(config)


def linear():
    return keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", input_dim=3)])


def numpy_sgd(batch, rate=0.1):
    """Return the losses and the weights of SGD on the mean squared error."""
    weights, losses = np.zeros((3, 1)), []
    for x, y in zip(X.reshape(-1, batch, 3), Y.reshape(-1, batch, 1), strict=True):
        losses.append(np.mean((x @ weights - y) ** 2))
        weights -= rate * 2 * x.T @ (x @ weights - y) / batch
    return losses, weights


def data(batch):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(batch, drop_remainder=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_transformer_gets_gradients_summed_over_replicas_and_micro_steps(strategy, compiled, warned):
    class IdentityViaTfOps(keras.layers.Layer):
        def call(self, x):
            y = tf.reshape(x, [tf.shape(x)[0], -1]) * np.ones(3)
            y += tf.zeros(tf.shape(y)) + 0 * tf.random.normal([3])
            return tf.cast(y, tf.float32)

    select_ipus(2)
    model = keras.Sequential([keras.Input(3), IdentityViaTfOps(), linear()])
    model.set_gradient_accumulation_options(2)
    optimizer = keras.optimizers.SGD(0.1, gradient_transformers=[lambda pairs: [(g / 4, v) for g, v in pairs]])
    model.compile(optimizer, "mse", steps_per_execution=2, jit_compile=compiled)
    model.fit(data(2), verbose=0)
    np.testing.assert_allclose(model.weights[0].numpy(), numpy_sgd(8)[1], rtol=1e-5)
    assert all("custom code" in line for line in warned())


def test_a_custom_loop_with_infeed_and_outfeed_queues_matches_numpy_sgd(strategy):
    model, optimizer, outfeed = linear(), keras.optimizers.SGD(0.1), ipu_outfeed_queue.IPUOutfeedQueue()

    def body(total, x, y):
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(y, model(x))
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        return total + loss, outfeed.enqueue({"loss": loss})

    infeed = ipu_infeed_queue.IPUInfeedQueue(data(4), prefetch_depth=2)
    total = strategy.run(tf.function(lambda: loops.repeat(4, body, [0.0], infeed)))
    losses, weights = numpy_sgd(4)
    np.testing.assert_allclose([total.numpy(), *outfeed.dequeue()["loss"]], [sum(losses), *losses], rtol=1e-5)
    np.testing.assert_allclose(model.weights[0].numpy(), weights, rtol=1e-5)


def test_a_sequential_model_takes_its_stages_before_it_is_built(strategy):
    select_ipus(2)
    model = keras.Sequential(
        [keras.layers.Flatten(), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
    )
    model.set_pipeline_stage_assignment([0, 1])
    options = [ipu.pipelining_ops.PipelineStageOptions({"partialsType": "half"})] * 2
    model.set_pipelining_options(4, None, None, "mean", forward_propagation_stages_poplar_options=options)
    model.compile(keras.optimizers.SGD(0.1), "mse", experimental_steps_per_execution=4)
    model.fit(data(2), verbose=0)
    np.testing.assert_allclose(model.weights[0].numpy(), numpy_sgd(8)[1], rtol=1e-5)


def test_a_static_loss_scale_prevents_underflow_and_is_saved_with_the_model(strategy, tmp_path):
    def trained(scale):
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros", dtype="mixed_float16")])
        inner = keras.optimizers.SGD(1e8)
        optimizer = keras.mixed_precision.LossScaleOptimizer(inner, dynamic=False, initial_scale=scale)
        model.compile(optimizer, "mse", loss_weights=[1e-9])
        model.fit(X, Y, batch_size=16, verbose=0)
        return model

    assert not trained(1).weights[0].numpy().any()
    trained(2**20).save(tmp_path / "saved")
    model = keras.models.load_model(tmp_path / "saved")
    np.testing.assert_allclose(model.weights[0].numpy(), numpy_sgd(16)[1], rtol=1e-2)
    assert (model.optimizer.dynamic, model.optimizer.loss_scale) == (False, 2**20)


def test_addon_layers_are_stock_so_plain_keras_loads_them(strategy, tmp_path):
    layers = [
        addons.Embedding(9, 4, input_length=3, serialization_factor=3),
        addons.PopnnLSTM(4, return_sequences=True, dropout_seed=1, partials_dtype=tf.float16),
        addons.RecomputationCheckpoint(),
        addons.GroupNormalization(strided_channel_grouping=False),
        addons.InstanceNormalization(channels_axis=-1),
        addons.LayerNormalization(axis=-1),
        addons.GRU(4),
        addons.Dropout(0.5, ref=False),
        addons.SerialDense(2, 2, "input_columns", tf.nn.softmax),
    ]
    model = keras.Sequential(layers)
    assert [layer.groups for layer in layers[3:5]] == [2, 4]
    model.save(tmp_path / "model.keras")
    script = "import keras, numpy; print(*keras.models.load_model('model.keras').predict(numpy.eye(3), verbose=0)[0])"
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    np.testing.assert_allclose(np.array(printed.stdout.split(), float), model.predict(np.eye(3))[0], rtol=1e-5)


def test_group_normalization_strides_its_groups_as_graphcores_does():
    x = np.random.default_rng(0).normal(size=(2, 3, 6)).astype("float32")
    expected = np.empty_like(x)
    for values, result in (x[..., 0::2], expected[..., 0::2]), (x[..., 1::2], expected[..., 1::2]):
        result[:] = (values - values.mean((1, 2), keepdims=True)) / np.sqrt(values.var((1, 2), keepdims=True) + 1e-3)
    np.testing.assert_allclose(addons.GroupNormalization()(x), expected, atol=1e-5)


class OldOptimizer(keras.optimizers.SGD):
    def _resource_apply_dense(self, grad, var):
        pass


class WrappingOptimizer(keras.optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        pass


def reuse_a_tape():
    weight = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = weight * 2
    tape.gradient(loss, weight), tape.gradient(loss, weight)


def carry_a_state():
    weight, state = tf.Variable(1.0), 0.0
    for _ in range(2):
        with tf.GradientTape() as tape:
            state = state + weight
        tape.gradient(state, weight)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (OldOptimizer, "_resource_apply_dense"),
        (lambda: linear().compile(WrappingOptimizer()), "overrides apply_gradients"),
        (lambda: keras.optimizers.SGD(gradient_aggregator=sum), "gradient_aggregator"),
        (lambda: keras.optimizers.SGD(clipnorm=1, gradient_transformers=[list]), "cannot also clip"),
        (lambda: keras.optimizers.SGD().get_gradients(tf.constant(1.0), linear().weights), "inside a tf.GradientTape"),
        (lambda: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), dynamic=False), "initial_scale"),
        (lambda: keras.layers.LSTM(1, time_major=True), "time_major=True"),
        (lambda: keras.layers.BatchNormalization(virtual_batch_size=2), "virtual_batch_size=2"),
        (lambda: keras.callbacks.ModelCheckpoint("name", period=2), "period=2"),
        (lambda: tf.shape(keras.Input(1)), "symbolic"),
        (lambda: tf.function(print, experimental_compiled=True), "did you mean experimental_compile"),
        (lambda: keras.layers.Resizing(2, 2, "bicubic"), "bicubic"),
        (lambda: tf.nn.dropout(X, 1), "rate=1"),
        (lambda: linear().set_weights([]), "given 0 weights, but has 1"),
        (lambda: list(data(4).map(lambda x, y: x + np.random.rand())), "numpy.random.rand.*again in Dataset.map"),
        (lambda: list(map(tf.function(lambda x: x * random.random()), X)), "random.random.*again in a tf.function"),
        (reuse_a_tape, "persistent=True"),
        (carry_a_state, "tf.stop_gradient"),
    ],
)
def test_unsupported_usage_raises_an_error_that_names_it(attempt, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        attempt()


def test_python_may_draw_random_numbers_where_tensorflow_would_run_it_each_time():
    class Shift(keras.layers.Layer):
        def build(self, shape):
            self.shift = np.random.rand()

        def call(self, x):
            return x + self.shift

    drawn = iter(tf.data.Dataset.from_generator(lambda: iter(lambda: np.random.rand(), None), tf.float32))
    first, second = Shift(), Shift()
    step = tf.function(lambda: second(first(next(drawn))))
    assert step() != step()
    assert first.shift != second.shift


@pytest.mark.parametrize("in_scope", [False, True])
def test_fit_refuses_to_restart_a_dataset_in_the_middle_of_its_steps(in_scope):
    with ipu.ipu_strategy.IPUStrategy().scope() if in_scope else nullcontext():
        model = linear()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(data(4), steps_per_epoch=2, epochs=2, verbose=0)
    np.testing.assert_allclose(model.weights[0].numpy(), numpy_sgd(4)[1], rtol=1e-5)
    model.fit(data(4), steps_per_epoch=4, epochs=2, verbose=0)
    with pytest.raises(ValueError, match=r"too few batches for steps_per_epoch=2.*repeat"):
        model.fit(data(4), steps_per_epoch=2, epochs=3, verbose=0)


def test_tensorflows_own_files_are_refused(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(ValueError, match="TensorFlow's own format"):
        keras.models.load_model(tmp_path)


@pytest.mark.parametrize("compiled", [False, True])
def test_logits_reach_the_loss_across_stages_and_replicas(strategy, compiled, warned):
    select_ipus(4)
    start = keras.initializers.Constant([[30.0, -30.0]])
    model = keras.Sequential([keras.layers.Dense(2, None, False, start, input_dim=1), keras.layers.Softmax()])
    model.set_pipeline_stage_assignment([0, 1])
    model.set_pipelining_options(2, gradient_accumulation_reduction_method="mean")
    model.compile(keras.optimizers.SGD(1), "sparse_categorical_crossentropy", jit_compile=compiled)
    assert model.fit(np.ones((4, 1)), np.ones(4), batch_size=1, verbose=0).history["loss"] == [60]
    assert model.weights[0].numpy().tolist() == [[28, -28]]
    assert not warned()


@pytest.mark.parametrize("in_scope", [False, True])
@pytest.mark.parametrize("metrics", [None, ["mae"]])
def test_a_custom_train_step_matches_numpy_sgd(metrics, in_scope):
    class CustomStep(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = linear()

        def train_step(self, batch):
            x, y = batch
            with tf.GradientTape() as tape:
                predicted = self.inner(x)
                loss = self.compiled_loss(y, predicted, regularization_losses=[tf.constant(1.0)])
            self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
            self.compiled_metrics.update_state(y, predicted)
            return {metric.name: metric.result() for metric in self.metrics}

    with ipu.ipu_strategy.IPUStrategy().scope() if in_scope else nullcontext():
        model = CustomStep()
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics)
    history = model.fit(data(4), verbose=0).history
    losses, weights = numpy_sgd(4)
    assert history.keys() == {"loss", *(metrics or ())}
    np.testing.assert_allclose(history["loss"], np.mean(losses) + 1, rtol=1e-5)
    np.testing.assert_allclose(model.weights[0].numpy(), weights, rtol=1e-5)


def test_a_metric_loads_from_the_config_that_tensorflow_writes_to_h5_files():
    metric = keras.metrics.MeanMetricWrapper.from_config({"name": "mae", "fn": "mean_absolute_error"})
    assert metric(np.zeros((1, 1)), np.full((1, 1), 3.0)) == 3
