"""`accelerate` against stock Keras."""

import copy
import subprocess
import sys

import keras
import numpy as np
import pytest
import torch
from keras import callbacks, layers, metrics, ops, optimizers

from tests.keras_models import CASES, CLASSIFY, assert_same_logs, assert_same_weights, compiled, floats, labels, mlp
from treadle import DimensionError, Plan
from treadle.keras import accelerate

X, Y = floats(22, 4), labels(22)
OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(0.1, momentum=0.9),
    "adam": lambda: optimizers.Adam(0.01),
    "adamw": lambda: optimizers.AdamW(0.01, weight_decay=0.3),
    "rmsprop": lambda: optimizers.RMSprop(0.01),
}


def fit_both(make, x=X, y=Y, plan=None, batch=4, extra=dict, **options):
    """Train one copy with stock Keras and one on the engine, compare them, and return both."""
    options = {"epochs": 2, "verbose": 0} | options
    stock = make()
    expected = stock.fit(x, y, batch_size=batch, **options, **extra())
    model = accelerate(make(), plan or Plan(batch, compile="off"))
    history = model.fit(x, y, **options, **extra())
    assert_same_logs(history.history, expected.history)
    assert_same_weights(model, stock)
    return model, stock


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("case", ["cnn", "lstm", "transformer", "two_headed", "subclassed"])
def test_weights_history_scores_and_predictions_match_stock_keras(case, optimizer):
    build, options, x, y = CASES[case]
    model, stock = fit_both(
        lambda: compiled(build, OPTIMIZERS[optimizer], **options), x, y, batch=8, validation_split=0.2
    )

    scores = [one.evaluate(x, y, batch_size=8, verbose=0, return_dict=True) for one in (model, stock)]
    assert_same_logs(*scores)
    predictions = [keras.tree.flatten(one.predict(x, verbose=0)) for one in (model, stock)]
    for ours, theirs in zip(*predictions, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_compiled_run_matches_stock_keras_and_compiles_once(caplog, warned):
    build, options, x, y = CASES["two_headed"]
    schedule = optimizers.schedules.CosineDecay(0.001, 10, warmup_target=0.02, warmup_steps=3)
    caplog.set_level("INFO", "treadle")

    def make():
        return compiled(build, lambda: optimizers.AdamW(schedule, weight_decay=0.3, global_clipnorm=0.5), **options)

    model, _ = fit_both(make, x, y, Plan(4, compile="on"), epochs=3, validation_data=(x, y))
    model.fit(x, y, verbose=0)

    assert not warned()
    assert caplog.messages == ["compiling the training step", "compiling the optimizer step"]


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.Lamb(0.01),
        lambda: optimizers.Adafactor(0.01),
        lambda: optimizers.Nadam(0.01, clipnorm=0.1),
        lambda: optimizers.SGD(optimizers.schedules.PiecewiseConstantDecay([3], [0.2, 0.01]), clipvalue=0.05),
        lambda: optimizers.SGD(0.2, use_ema=True, ema_momentum=0.5),
        lambda: optimizers.SGD(0.2, gradient_accumulation_steps=3),
        lambda: optimizers.SGD(0.2, loss_scale_factor=64.0),
        lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.2), 4.0, dynamic_growth_steps=5),
    ],
)
def test_optimizer_options_match_stock_keras(optimizer):
    model, stock = fit_both(lambda: compiled(mlp, optimizer))
    for ours, theirs in zip(model.optimizer.variables, stock.optimizer.variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_regularizer": "l2", "bias_regularizer": "l1", "activity_regularizer": "l2"},
        {"kernel_constraint": keras.constraints.MaxNorm(0.5)},
        {"trainable": False},
    ],
    ids=["regularizers", "constraint", "frozen"],
)
def test_regularizers_constraints_and_frozen_layers_match_stock_keras(options):
    fit_both(lambda: compiled(lambda: mlp(**options)), validation_data=(X, Y))


@pytest.mark.parametrize("weights", [{"sample_weight": np.linspace(0, 2, 22)}, {"class_weight": {0: 3, 2: 0.1}}])
def test_sample_and_class_weights_apply_to_the_loss_and_weighted_metrics(weights):
    fit_both(lambda: compiled(mlp, **CLASSIFY, weighted_metrics=["accuracy"]), **weights)


def test_a_mask_reaches_the_loss():
    def tagger():
        tokens = keras.Input((5,), dtype="int32")
        return keras.Sequential([tokens, layers.Embedding(7, 4, mask_zero=True), layers.Dense(3, "softmax")])

    fit_both(lambda: compiled(tagger), CASES["lstm"][2], labels((22, 5)))


def test_a_stateful_rnn_carries_its_state():
    def build():
        return keras.Sequential([keras.Input((3, 2), batch_size=4), layers.GRU(3, stateful=True)])

    x, y = floats(12, 3, 2), floats(12, 3)
    model = accelerate(compiled(build, loss="mse"), Plan(4))
    stock = compiled(build, loss="mse")
    np.testing.assert_allclose(model.predict(x, verbose=0), stock.predict(x, batch_size=4, verbose=0), atol=1e-6)
    with pytest.raises(ValueError, match="stateful RNN needs replicas=1"):
        accelerate(model, Plan(4, replicas=2)).fit(x, y, verbose=0)


class PythonStateMetric(metrics.Metric):
    def __init__(self):
        super().__init__(name="positives")
        self.seen = []

    def update_state(self, y_true, y_pred, sample_weight=None):
        if not y_true.is_meta:
            self.seen.append(float(y_true.sum()))

    def result(self):
        return sum(self.seen)

    def reset_state(self):
        self.seen = []


def test_any_metric_covers_all_replicas():
    def make():
        stock = [
            metrics.AUC(),
            metrics.Precision(),
            metrics.F1Score(average="macro"),
            metrics.R2Score(),
            PythonStateMetric(),
        ]
        return compiled(mlp, lambda: optimizers.SGD(0.0), loss="categorical_crossentropy", metrics=stock)

    y = np.eye(3, dtype="float32")[Y]
    fit_both(make, y=y, plan=Plan(2, replicas=3, accumulation=2), batch=22, validation_data=(X, y))


def test_overridden_compute_loss_and_compute_metrics_run():
    class Custom(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight) + ops.sum(self.weights[0] ** 2)

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, y, y_pred, sample_weight) | {"top": ops.max(y_pred)}

    fit_both(lambda: compiled(lambda: Custom(mlp().layers)))


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("cnn", {"replicas": 3, "norm_group": 3}),
        ("lstm", {"replicas": 3, "norm_group": 3}),
        ("two_headed", {"accumulation": 3}),
        ("transformer", {"replicas": 3}),
    ],
)
def test_a_plan_equals_stock_keras_on_its_global_batch(case, layout):
    """The last update is short: 22 = 12 + 4 + 4 + 2."""
    build, options, x, y = CASES[case]
    fit_both(lambda: compiled(build, **options), x, y, Plan(4, **layout), batch=12)


def test_callbacks_see_current_weights_and_can_change_the_rate_and_stop_training():
    def run(model, **options):
        seen = []

        def after(batch, logs):
            seen.append([batch, logs["loss"], model.weights[0].numpy().sum()])
            model.stop_training = len(seen) == 15

        schedule = callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))
        callback = callbacks.LambdaCallback(on_train_batch_end=after)
        return seen, model.fit(X, Y, epochs=9, verbose=0, callbacks=[schedule, callback], **options).history

    ours, theirs = run(accelerate(compiled(mlp), Plan(4))), run(compiled(mlp), batch_size=4)
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-5)
    assert_same_logs(ours[1], theirs[1])


def test_batch_callbacks_come_once_per_execution_and_count_micro_steps():
    model, seen = accelerate(compiled(mlp, **CLASSIFY, steps_per_execution=4), Plan(1, replicas=2, accumulation=2)), []
    callback = callbacks.LambdaCallback(
        on_train_batch_begin=lambda step, logs: seen.append(step),
        on_train_batch_end=lambda step, logs: seen.append(step),
    )
    model.fit(X, Y, verbose=0, callbacks=callback)
    assert (seen, callback.params["steps"]) == ([0, 3, 4, 7, 8, 10], 11)


def test_early_stopping_and_checkpoints_work(tmp_path):
    def extra():
        stop = callbacks.EarlyStopping(patience=1, restore_best_weights=True)
        return {"callbacks": [stop, callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)]}

    model, _ = fit_both(lambda: compiled(mlp), epochs=30, validation_data=(X, (Y + 1) % 3), extra=extra)
    assert len(model.history.epoch) < 30
    assert_same_weights(keras.saving.load_model(tmp_path / "best.keras"), model, 0)


def test_the_progress_bar_ends_with_the_epochs_logs(capsys):
    history = accelerate(compiled(mlp), Plan(4, replicas=2)).fit(X, Y, validation_data=(X, Y))
    last = capsys.readouterr().out.splitlines()[-1]
    assert "3/3" in last
    assert f"val_loss: {history.history['val_loss'][0]:.4f}" in last


def test_the_saved_model_loads_without_treadle(tmp_path):
    build, options, x, y = CASES["cnn"]
    model = accelerate(compiled(build, OPTIMIZERS["adam"], **options), Plan(4, replicas=2))
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=x, expected=model.predict(x, verbose=0))
    script = (
        "import sys; sys.modules['treadle'] = None; import keras, numpy as np; data = np.load('data.npz');"
        "model = keras.saving.load_model('model.keras'); assert model.optimizer.iterations.numpy() == 3;"
        "np.testing.assert_allclose(model.predict(data['x']), data['expected'], atol=1e-6)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_reloaded_model_continues_the_sequence_of_dropout_masks():
    def build():
        return keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(3, "softmax")])

    plan, options = Plan(4, seed=3), {"verbose": 0, "shuffle": False}
    whole, half = (accelerate(compiled(build), plan) for _ in range(2))
    whole.fit(X, Y, epochs=2, **options)
    half.fit(X, Y, **options)
    resumed = accelerate(copy.deepcopy(half), plan)
    resumed.fit(X, Y, **options)
    assert_same_weights(resumed, whole, 0)


def test_unfreezing_and_compiling_again_takes_effect():
    def make(plan=None):
        model = compiled(lambda: mlp(trainable=False))
        model = accelerate(model, plan) if plan else model
        model.fit(X, Y, batch_size=4, verbose=0)
        model.trainable = True
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(X, Y, batch_size=4, verbose=0)
        return model

    assert_same_weights(make(Plan(4)), make())


def test_an_unbuilt_uncompiled_model_predicts():
    model = accelerate(CASES["subclassed"][0](), Plan(4, replicas=4))
    with torch.no_grad():
        np.testing.assert_allclose(model.predict(X, verbose=0), model(X), atol=1e-6)


class Penalised(layers.Dense):
    def call(self, x):
        output = super().call(x)
        self.add_loss(ops.square(output)[:, 0])
        return output


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("way", ["reads a layer's losses", "adds a loss", "runs a layer again"])
def test_compute_loss_sees_the_losses_that_it_sees_in_stock_keras(way, graph):
    class CustomLoss(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            first = self.layers[0]
            if way == "reads a layer's losses":
                return ops.mean(y_pred[:, 0]) + sum(map(ops.mean, first.losses))
            self.add_loss(ops.sum(y_pred[:, 0])) if way == "adds a loss" else first(2 * x)
            return super().compute_loss(x, y, y_pred, sample_weight, training)

    class CustomCall(CustomLoss):
        def call(self, inputs, training=None):
            return self.layers[1](self.layers[0](inputs))

    def build():
        parts = [keras.Input((4,)), Penalised(5, "tanh", kernel_regularizer="l2"), layers.Dense(3, "softmax")]
        return (CustomLoss if graph else CustomCall)(parts)

    fit_both(lambda: compiled(build))


def test_a_call_without_a_training_argument_trains_as_in_stock_keras():
    class NoTrainingArgument(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.body = layers.BatchNormalization(), mlp()
            self(X)

        def call(self, x):
            return self.body(self.norm(x))

    fit_both(lambda: compiled(NoTrainingArgument))


def test_a_compiled_run_matches_stock_keras_with_a_changing_regularizer_and_schedule_free_adamw(warned):
    def make():
        return compiled(lambda: mlp(kernel_regularizer="l2"), lambda: optimizers.ScheduleFreeAdamW(0.05))

    class RaiseL2(callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.layers[0].kernel_regularizer.l2 = 0.5

    fit_both(make, plan=Plan(4, compile="on"), extra=lambda: {"callbacks": [RaiseL2()]})
    assert not warned()


def test_inputs_of_the_wrong_shape_are_refused_as_in_stock_keras():
    inputs = [keras.Input((3,)), keras.Input((1,))]
    model = accelerate(keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs))), Plan(4))
    with pytest.raises(ValueError, match=r"expected shape=\(None, 3\)"):
        model.predict([X[:, :1], X[:, 1:]], verbose=0)
    with pytest.raises(ValueError, match=r"hidden|sequential"):
        accelerate(mlp(), Plan(4)).predict(X[:, 1:], verbose=0)


def test_equal_seeds_give_equal_random_numbers_but_each_call_of_a_shared_layer_differs():
    image = keras.Input((1, 2, 1))
    first, twin, other = (layers.RandomFlip("horizontal", seed=seed) for seed in (7, 7, 8))
    outputs = [first(image, training=True), twin(image, training=True), other(image, training=True)]
    shared = layers.RandomFlip("horizontal", seed=9)
    outputs += [shared(image, training=True), shared(image, training=True)]
    a, b, c, d, e = accelerate(keras.Model(image, outputs), Plan(32)).predict(floats(64, 1, 2, 1), verbose=0)

    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)
    assert not np.array_equal(d, e)


def test_no_dropout_mask_repeats_across_epochs_or_recompiling():
    model = accelerate(keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), mlp()]), Plan(22))
    losses = []
    for _ in range(2):
        model.compile(optimizers.SGD(0.0, gradient_accumulation_steps=8), "sparse_categorical_crossentropy")
        losses += model.fit(X, Y, epochs=3, shuffle=False, verbose=0).history["loss"]
    assert len(set(losses)) == 6


def test_a_custom_fit_and_invalid_arguments_are_refused():
    class CustomFit(keras.Sequential):
        def fit(self, *data):
            return {}

    with pytest.raises(ValueError, match="CustomFit overrides fit"):
        accelerate(compiled(lambda: CustomFit(mlp().layers)), Plan(4)).fit(X, Y)
    with pytest.raises(DimensionError, match="batch_size=8 differs from the plan's micro_batch=4"):
        accelerate(compiled(mlp), Plan(4)).fit(X, Y, batch_size=8)
    with pytest.raises(ValueError, match="compile"):
        accelerate(mlp(), Plan(4)).fit(X, Y)
    with pytest.raises(TypeError, match="takes a Keras model"):
        accelerate(torch.nn.Linear(1, 1), Plan(4))
