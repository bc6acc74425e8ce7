import keras
import numpy as np
import pytest
import torch
from keras import layers

from tests.keras_models import CLASSIFY, assert_same_logs, assert_same_weights, compiled, floats, labels, mlp
from treadle import ipu
from treadle.ipu.config import DeviceConnectionType, IPUConfig, StochasticRoundingBehaviour
from treadle.ipu.ipu_strategy import IPUStrategy

QUIET = {"shuffle": False, "verbose": 0}


def scalar(start=1.0, dtype=None):
    dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(start), dtype=dtype)
    return keras.Sequential([keras.Input((1,)), dense])


def test_a_norm_group_of_two_equals_one_batch_of_twice_the_size_and_differs_from_groups_of_one(configure):
    def make():
        ones = layers.Dense(1, kernel_initializer="ones", use_bias=False, trainable=False)
        parts = [keras.Input((3, 3, 1)), layers.BatchNormalization(momentum=0.5), layers.Flatten(), ones]
        loss = keras.losses.MeanSquaredError(reduction="sum")
        return compiled(lambda: keras.Sequential(parts), lambda: keras.optimizers.SGD(1e-3), loss=loss)

    # The replicas' inputs have different offsets. Normalizing each replica alone removes them; a norm group does not.
    x, y = floats(20, 3, 3, 1) + 3 * (np.arange(20) // 5 % 2).reshape(-1, 1, 1, 1), np.ones(20)
    stock, gammas = make(), {}
    stock.fit(x, y, batch_size=10, **QUIET)
    for group in (1, 2):
        configure(2, group)
        with IPUStrategy().scope():
            model = make()
        model.steps_per_execution = 4
        model.fit(x, y, batch_size=5, steps_per_epoch=4, **QUIET)
        gammas[group] = model.weights[0].numpy().item()

    assert_same_weights(model, stock)
    assert abs(gammas[1] - gammas[2]) > 0.3


@pytest.mark.parametrize(
    ("replicas", "steps", "method", "expected"),
    [(1, 1, "sum", 3), (2, 1, "sum", 5), (2, 3, "SUM", 13), (2, 3, "mean", 5), (1, 3, "running_mean", 3)],
)
def test_gradients_are_summed_over_replicas_and_reduced_over_micro_steps_as_configured(
    configure, scope, replicas, steps, method, expected
):
    """Each micro-batch has the gradient -2."""
    configure(replicas)
    model, count = scalar(), replicas * steps
    model.set_gradient_accumulation_options(steps, method, False, offload_weight_update_variables=False)
    model.compile(keras.optimizers.SGD(1.0), "mse", steps_per_execution=steps)
    model.fit(np.ones((count, 1)), np.full((count, 1), 2), batch_size=1, **QUIET)
    assert model.weights[0].numpy().item() == pytest.approx(expected)


def test_logs_cover_all_replicas_and_a_partial_batch_and_execution(configure):
    x, y = floats(23, 4), labels(23)
    stock = compiled(mlp)
    configure(4)
    with IPUStrategy().scope():
        model = compiled(mlp, lambda: keras.optimizers.SGD(0.0), **CLASSIFY, steps_per_execution=2)
    expected = stock.evaluate(x, y, verbose=0, return_dict=True)
    history = model.fit(x, y, batch_size=2, verbose=0).history

    assert_same_logs({key: values[0] for key, values in history.items()}, expected)
    assert_same_logs(model.evaluate(x, y, batch_size=2, verbose=0, return_dict=True), expected)
    np.testing.assert_allclose(model.predict(x, batch_size=2, verbose=0), stock.predict(x, verbose=0), atol=1e-6)
    assert model.optimizer.iterations.numpy() == 3


@pytest.mark.parametrize(("asynchronous", "expected"), [(False, [3, 5]), (True, [1, 3, 5])])
def test_callbacks_come_once_per_execution(scope, asynchronous, expected):
    model, seen = scalar(), []
    model.set_gradient_accumulation_options(2)
    model.set_asynchronous_callbacks(asynchronous)
    model.compile("sgd", "mse", steps_per_execution=4)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: seen.append(step))
    model.fit(np.ones((6, 1)), np.ones((6, 1)), batch_size=1, callbacks=[callback], verbose=0)
    assert seen == expected


def test_steps_per_execution_must_be_a_multiple_of_the_accumulation_steps(scope):
    model = scalar()
    model.set_gradient_accumulation_options(2)
    model.compile("sgd", "mse", steps_per_execution=3)
    with pytest.raises(RuntimeError, match="steps_per_execution=3 is not a multiple of 2"):
        model.fit(np.ones((6, 1)), np.ones((6, 1)))


def test_run_calls_a_function_once_and_its_results_have_numpy(configure):
    configure(2)
    model, calls = scalar(3), []

    def function(x, *, shift):
        calls.append(x)
        return {"output": model(x, training=True) + shift, "others": [model.weights[0], 2.5, None]}

    result = IPUStrategy().run(function, args=[torch.ones(1, 1)], kwargs={"shift": 1})
    weight, number, nothing = result["others"]
    assert (len(calls), result["output"].numpy(), weight.numpy(), number.numpy(), nothing) == (1, 4, 3, 2.5, None)


def test_a_batch_size_scaled_by_num_replicas_in_sync_stays_one_micro_batch(configure):
    configure(2)
    strategy = IPUStrategy()
    with strategy.scope():
        model = compiled(scalar, lambda: keras.optimizers.SGD(0.1), loss="mse")
    model.fit(np.ones((12, 1)), np.ones((12, 1)), batch_size=3 * strategy.num_replicas_in_sync, **QUIET)
    assert model.optimizer.iterations.numpy() == 2


def test_keras_is_untouched_outside_the_scope():
    classes = keras.Model, keras.Sequential, keras.Operation, keras.src.ops.node.Node
    before = [dict(vars(cls)) for cls in classes]
    with IPUStrategy().scope(), ipu.PipelineStage(0):
        inside = mlp()
    assert [dict(vars(cls)) for cls in classes] == before
    assert type(inside) is keras.Sequential
    assert (hasattr(inside, "set_pipelining_options"), hasattr(mlp(), "set_pipelining_options")) == (True, False)


def test_reset_ipu_seed_determines_dropout(scope, monkeypatch):
    monkeypatch.setattr(ipu.config, "_system", ipu.config.System())

    def trained(seed):
        ipu.utils.reset_ipu_seed(seed)
        model = compiled(lambda: keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(3, "softmax")]))
        model.fit(floats(16, 4), labels(16), batch_size=4, **QUIET)
        return model.get_weights()[0].tolist()

    assert trained(1) == trained(1) != trained(2)


def test_floating_point_behaviour_reaches_the_engine(configure, scope):
    configure(esr=StochasticRoundingBehaviour.from_bool(True), oflo=True)
    model = scalar(1000, "float16")
    model.compile(keras.optimizers.SGD(0.1), lambda _, output: output)
    model.fit(np.ones((100, 1)), np.ones((100, 1)), batch_size=1, verbose=0)
    assert 980 < model.weights[0].numpy().item() < 998
    with pytest.raises(FloatingPointError, match=r"float16 overflow.* in dense"):
        model.predict(np.full((1, 1), 100), verbose=0)


@pytest.mark.parametrize("stateless", [False, True])
def test_automatic_loss_scaling_keeps_its_factor_and_maximum_outside_fit(stateless):
    weight, optimizer, scales = keras.Variable([0.0]), ipu.ALSOptimizer(keras.optimizers.SGD(1.0), 1, 2, 4, 8), []
    if stateless:
        optimizer.build([weight])
    for gradient in [1, 1, 1, 1, 1, np.inf, 1, 1]:
        gradients = [optimizer.scale_loss(torch.full((1,), float(gradient)))]
        if stateless:
            values = [variable.value for variable in optimizer.variables]
            weights, state = optimizer.stateless_apply(values, gradients, [weight.value])
            for variable, value in zip([weight, *optimizer.variables], [*weights, *state], strict=True):
                variable.assign(value)
        else:
            optimizer.apply_gradients(zip(gradients, [weight], strict=True))
        scales.append(optimizer.dynamic_scale.numpy())
    assert (scales, weight.numpy()) == ([1, 4, 4, 8, 8, 2, 2, 8], -7)


def test_automatic_loss_scaling_refuses_histogram_arguments_by_name_and_keeps_the_rest():
    with pytest.raises(ValueError, match="does not support accumulate_statistics_over_update_period"):
        ipu.ALSOptimizer("sgd", 1, 8, 2, 32768, True)
    with pytest.raises(ValueError, match="does not support lpf_alpha"):
        ipu.ALSOptimizer("sgd", lpf_alpha=0.5)
    config = ipu.ALSOptimizer("sgd", 2, 3, 4, 5, name="scaled").get_config()
    assert ipu.ALSOptimizer.from_config(config).get_config() == config


def test_a_misspelt_field_is_an_error():
    with pytest.raises(ValueError, match="no field auto_select_ipu; did you mean auto_select_ipus"):
        IPUConfig().auto_select_ipu = 2
    with pytest.raises(AttributeError, match=r"no field norms\.experimentl; did you mean experimental"):
        IPUConfig().norms.experimentl.distributed_batch_norm_replica_group_size = 2
    with pytest.raises(ValueError, match="norms is a section"):
        IPUConfig().norms = 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: setattr(config, "select_ipus", [0]), "select_ipus names physical IPUs"),
        (lambda config: setattr(config, "auto_select_ipus", 0), "auto_select_ipus=0"),
        (lambda config: setattr(config, "auto_select_ipus", [1, 1]), "several TensorFlow devices"),
        (lambda config: setattr(config.device_connection, "type", DeviceConnectionType.PRE_COMPILE), "PRE_COMPILE"),
        (lambda config: setattr(config.norms.experimental, "distributed_batch_norm_replica_group_size", 0), "size=0"),
    ],
)
def test_an_unsupported_or_invalid_configuration_is_refused(change, message):
    config = IPUConfig()
    change(config)
    with pytest.raises(ValueError, match=message):
        config.configure_ipu_system()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("set_gradient_accumulation_options", {"gradient_accumulation_steps_per_replica": 0}, "accumulation=0"),
        ("set_gradient_accumulation_options", {"gradient_accumulation_reduction_method": "max"}, "use SUM, MEAN or"),
        ("set_gradient_accumulation_options", {"dtype": "float16"}, "accumulated in float32"),
        ("set_pipelining_options", {"device_mapping": [0.5]}, "list of whole numbers"),
        ("set_pipelining_options", {"offload_activation": True}, "did you mean offload_activations"),
        ("set_replication_options", {"replicated_metric_reduction_method": "list"}, "logs cover all replicas"),
    ],
)
def test_a_bad_option_raises_an_error_that_names_it(scope, method, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(scalar(), method)(**options)
