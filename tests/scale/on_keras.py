import keras
import numpy as np
import pytest
import torch
from keras import layers

from tests.scale.scenarios import rank, scenario
from treadle import Plan, ipu
from treadle.engine.distributed import collectives
from treadle.keras import OutfeedQueue, accelerate
from treadle.keras.enqueuers import wrap_loss_in_enqueuer
from treadle.vision.models import ModelFactory

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(480, 4, 4, 2)) + np.arange(480)[:, None, None, None] % 7 / 3, RANDOM.integers(3, size=480)
PLAN = {"accumulation": 4, "replicas": 4, "precision": "64.64", "compile": "off"}
SPLIT = {"splits": ["flat"]}
SCHEDULES = {name: ((2, 4), SPLIT | {"schedule": name}) for name in ("grouped", "interleaved", "sequential")}


class Tap(layers.Layer):
    def __init__(self):
        super().__init__()
        self.queue = OutfeedQueue()

    def call(self, x):
        self.queue.enqueue({"seen": x[:, 0, 0]})
        self.add_loss(0.01 * (x**2).mean())
        return x


class SubclassedNorm(layers.BatchNormalization):
    """A subclass, so treadle runs Keras's `call` and not torch's batch norm."""


def cnn(*middle, norm=layers.BatchNormalization):
    keras.utils.set_random_seed(1 + rank())
    first = [layers.Conv2D(3, 3, kernel_regularizer="l2"), norm(momentum=0.7), layers.Activation("tanh"), *middle]
    return keras.Sequential([keras.Input((4, 4, 2)), *first, layers.Flatten(name="flat"), layers.Dense(3, "softmax")])


def weights_of(model):
    return [variable.value.detach() for variable in (*model.weights, *model.optimizer.variables)]


def in_float32(history):
    """Keras's metrics are float32, so they are compared with the float32 tolerance."""
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in history.items()}


@scenario(
    groups_of_2=((2, 4), {"norm_group": 2}),
    subclassed_norm=((4,), {"norm_group": 2, "norm": SubclassedNorm}),
    **SCHEDULES,
)
def keras_fit(folder, norm=layers.BatchNormalization, **plan):
    tap = Tap()
    if "norm_group" in plan:
        tap.add_loss = lambda _: None  # This loss would mix the samples of a norm group.
    model = accelerate(cnn(tap, layers.Dropout(0.2), norm=norm), Plan(3, **PLAN | plan))
    loss = wrap_loss_in_enqueuer(keras.losses.SparseCategoricalCrossentropy, ["each"])()
    rate = keras.optimizers.schedules.ExponentialDecay(0.02, 3, 0.5)
    model.compile(keras.optimizers.Adam(rate, epsilon=1e-3, global_clipnorm=0.1), loss, metrics=["accuracy"])
    history = model.fit(X, Y, validation_data=(X[:20], Y[:20]), verbose=0).history
    assert int(model.optimizer.iterations.value) == 10
    queues = tap.queue.dequeue(), loss.outfeed_queue.dequeue()
    return weights_of(model), queues, in_float32(history), model.predict(X[:14], verbose=0)


@scenario(replicas=((2, 4), {"norm_group": 2}), pipeline=((4,), {"splits": ["conv3_block1_layer1_bn"]}))
def pooled_statistics(folder, **plan):
    keras.utils.set_random_seed(1)
    model = accelerate(ModelFactory.create_model("cifar_resnet8", (4, 4, 2), 3), Plan(3, **PLAN | plan))
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(X[:57], Y[:57], verbose=0)
    return weights_of(model)


@scenario(2)
def a_mask_crosses_from_a_stage_without_weights(folder):
    keras.utils.set_random_seed(1)
    parts = [keras.Input((4, 8)), layers.Masking(), layers.LSTM(3, "softmax", name="lstm")]
    model = accelerate(keras.Sequential(parts), Plan(3, **PLAN, splits=["lstm"]))
    model.compile(keras.optimizers.Nadam(global_clipnorm=0.1), "sparse_categorical_crossentropy")
    model.fit(X.reshape(-1, 4, 8)[:60] * (X[:60, :, 0, :1] > 0), Y[:60], epochs=2, verbose=0)
    return weights_of(model)


class Batches(keras.utils.PyDataset):
    read = ends = 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.read += 1
        return X[index * 3 :][:3] + self.ends, Y[index * 3 :][:3]

    def on_epoch_end(self):
        self.ends += 1


@scenario(2)
def keras_files_and_callbacks(folder):
    folder = folder / f"keras-on-{collectives.world_group().size}"
    folder.mkdir(exist_ok=True)
    model, data = accelerate(cnn(), Plan(3, **PLAN)), Batches()
    model.compile("sgd", "sparse_categorical_crossentropy")
    last = rank() == collectives.world_group().size - 1
    callbacks = [
        keras.callbacks.CSVLogger(folder / f"log-{rank()}.csv"),
        keras.callbacks.ModelCheckpoint(folder / "model.keras"),
        keras.callbacks.BackupAndRestore(str(folder / "backup")),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _: setattr(model, "stop_training", last and epoch == 1)
        ),
    ]
    history = model.fit(data, epochs=5, callbacks=callbacks, verbose=0).history
    assert data.read == 1 + 2 * 16 // collectives.world_group().size
    assert (len(history["loss"]), [path.name for path in folder.glob("*.csv")]) == (2, ["log-0.csv"])
    return keras.models.load_model(folder / "model.keras").get_weights(), model.get_weights()


@scenario(2)
def keras_steps_of_the_models_own(folder):
    model = accelerate(cnn(), Plan(3, replicas=2))
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.predict_step = lambda x: model(x) * 2
    model.train_step = model.test_step = lambda data: {}
    for run in (model.fit, model.evaluate) if collectives.world_group().size > 1 else ():
        with pytest.raises(ValueError, match=r"overrides .*_step.*2 processes"):
            run(X[:6], Y[:6], verbose=0)
    return model.predict(X[:8], verbose=0)


@scenario(2)
def keras_metrics_that_count(folder):
    model = accelerate(keras.Sequential([keras.Input((1,)), keras.layers.Identity()]), Plan(2, replicas=2))
    model.compile(loss="mse", metrics=[keras.metrics.TruePositives()])
    return model.evaluate(np.ones((8, 1)), np.ones((8, 1)), verbose=0)


@scenario(2)
def stages_that_share_a_host_generator_are_refused(folder):
    if collectives.world_group().size > 1:
        noisy = [keras.layers.Lambda(lambda x: x * np.random.rand(), name=name) for name in "ab"]
        model = accelerate(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), *noisy]), Plan(3, splits=["b"]))
        model.compile("sgd", "mse")
        with pytest.raises(ValueError, match="stages on different devices draw from one generator"):
            model.fit(np.ones((3, 2)), np.ones((3, 2)), verbose=0)


@scenario(2, 4)
def ipu_pipeline(folder):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 4
    config.configure_ipu_system()
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = cnn()
        model.set_pipeline_stage_assignment([0, 0, 0, 1, 1])
        model.set_pipelining_options(2, pipeline_schedule=ipu.PipelineSchedule.Interleaved)
        model.compile("sgd", "sparse_categorical_crossentropy", steps_per_execution=4)
        model.fit(X[:48], Y[:48], batch_size=3, verbose=0)
    ipu.config.IPUConfig().configure_ipu_system()
    return weights_of(model)
