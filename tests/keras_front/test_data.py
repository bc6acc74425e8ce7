"""Every kind of data gives the weights that the same arrays give in stock Keras."""

import itertools
import threading

import keras
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from tests.keras_models import CASES, assert_same_weights, compiled, floats, labels, mlp
from treadle import DimensionError, Plan, Trainer
from treadle.keras import accelerate, lower
from treadle.keras.data import Feed

X, Y = floats(22, 4), labels(22)
BATCHES = [(X[start : start + 4], Y[start : start + 4]) for start in range(0, 22, 4)]


class Batches(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.ended = 0

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]

    def on_epoch_end(self):
        self.ended += 1


def tf_dataset():
    tf = pytest.importorskip("tensorflow")
    return {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)}


SOURCES = {
    "tensors": lambda: {"x": torch.tensor(X), "y": torch.tensor(Y)},
    "float64": lambda: {"x": X.astype("float64"), "y": Y},
    "all_steps": lambda: {"x": X, "y": Y, "steps_per_epoch": -1},
    "py_dataset": lambda: {"x": Batches()},
    "py_dataset_with_workers": lambda: {"x": Batches(workers=2)},
    "data_loader": lambda: {"x": DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 4)},
    "generator": lambda: {"x": (batch for batch in itertools.cycle(BATCHES)), "steps_per_epoch": 6},
    "tf_data": tf_dataset,
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_data_source_gives_the_same_weights_as_arrays(source):
    options = {"epochs": 2, "shuffle": False, "verbose": 0, "class_weight": {1: 2.0}}
    stock, model = compiled(mlp), accelerate(compiled(mlp), Plan(4, replicas=2))
    stock.fit(X, Y, batch_size=8, **options)
    model.fit(**SOURCES[source](), **options)
    assert_same_weights(model, stock)


def test_a_py_dataset_is_shuffled_and_gets_on_epoch_end_as_in_stock_keras():
    stock, model, data = compiled(mlp), accelerate(compiled(mlp), Plan(4)), [Batches(), Batches()]
    for one, batches in zip((stock, model), data, strict=True):
        one.fit(batches, epochs=3, verbose=0)
    assert_same_weights(model, stock)
    assert data[0].ended == data[1].ended


def test_dict_inputs_and_targets_are_matched_by_name():
    build, options, x, y = CASES["two_headed"]
    stock, model = compiled(build, **options), accelerate(compiled(build, **options), Plan(4))
    stock.fit(x, y, batch_size=4, verbose=0)
    model.fit({"right": x[1], "left": x[0]}, {"size": y[1], "kind": y[0]}, verbose=0)
    assert_same_weights(model, stock)


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_epochs_of_a_given_length_never_drop_or_repeat_a_batch(count, steps, one_shot):
    rows = np.arange(count * steps)[:, None]
    feed = Feed((row for row in rows) if one_shot else rows, batch_size=1, steps=steps)
    assert feed.first_batch[0].item() == 0
    seen = []
    for _ in range(count):
        with feed.epoch() as batches:
            seen.append([x.item() for x, _ in batches])
    assert seen == rows.reshape(count, steps).tolist()


def test_a_generator_is_predicted_once_and_in_order():
    model = accelerate(mlp(), Plan(4, replicas=4))
    np.testing.assert_array_equal(model.predict((x for x, _ in BATCHES), verbose=0), model.predict(X, verbose=0))


def test_data_that_runs_out_warns():
    with pytest.warns(UserWarning, match="ran out of data after 6 batches"):
        accelerate(compiled(mlp), Plan(4)).fit(iter(BATCHES), steps_per_epoch=7, verbose=0)


def test_an_error_in_the_data_reaches_the_caller():
    def failing():
        yield from BATCHES[:3]
        raise OSError("the disk is gone")

    model = accelerate(compiled(mlp), Plan(4))
    with pytest.raises(OSError, match="the disk is gone"):
        model.fit(failing(), verbose=0)
    assert model.optimizer.iterations.numpy() == 3


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"x": X[:0], "y": Y[:0]}, DimensionError, "the data is empty"),
        ({"x": X, "y": Y[:5]}, ValueError, "cardinality"),
        ({"x": Batches(), "y": Y}, ValueError, "leave out y"),
        ({"x": X.tolist(), "y": Y}, ValueError, "convert it to NumPy"),
        ({"x": X, "y": Y.tolist()}, ValueError, "convert it to NumPy"),
        ({"x": iter([(X, Y)])}, DimensionError, "22 samples, but micro_batch=4"),
        ({"x": X, "y": Y, "steps_per_epoch": 0}, DimensionError, "the number of steps is 0"),
    ],
)
def test_bad_data_raises_an_error_that_names_the_cause(data, error, message):
    with pytest.raises(error, match=message):
        accelerate(compiled(mlp), Plan(4)).fit(**data, verbose=0)


@pytest.mark.parametrize(("width", "arrays", "threaded"), [(4, True, False), (5000, True, True), (4, False, True)])
def test_only_small_batches_of_arrays_are_read_without_a_thread(width, arrays, threaded):
    x, y, seen = floats(8, width), labels(8), []
    model = accelerate(compiled(lambda: keras.Sequential([keras.layers.Dense(3, "softmax")])), Plan(4))
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: seen.extend(threading.enumerate()))
    model.fit(*((x, y) if arrays else [iter([(x[:4], y[:4])])]), callbacks=[callback], verbose=0)
    assert any(thread.name.startswith("treadle-infeed") for thread in seen) == threaded


def test_stop_training_ends_an_epoch_of_arrays_even_without_batch_callbacks():
    def loss(target, output):
        model.stop_training = int(model.optimizer.iterations) == 2
        return output.sum()

    model = accelerate(compiled(mlp, loss=loss), Plan(4, compile="off"))
    model.fit(floats(40, 4), labels(40), verbose=0)
    assert model.optimizer.iterations.numpy() == 3


@pytest.mark.parametrize(("hook", "steps"), [("on_epoch_end", 2), ("on_train_batch_end", None)])
def test_later_batches_see_a_callbacks_edits_to_the_arrays(hook, steps):
    def losses(wrap):
        y, model = np.zeros((32, 1), "float32"), keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.0), "mae")
        edit = keras.callbacks.LambdaCallback(**{hook: lambda _, logs: np.add(y, 1, out=y)})
        return wrap(model).fit(y * 0, y, 4, epochs=2, steps_per_epoch=steps, callbacks=[edit], verbose=0).history

    assert losses(lambda model: accelerate(model, Plan(4)))["loss"] == ([0, 1] if steps else [3.5, 11.5])


def test_a_layer_that_computes_from_its_seed_gets_a_new_one_in_each_update():
    class Noise(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.generator = keras.random.SeedGenerator(1)

        def call(self, x):
            return x + keras.ops.cast(self.generator.next()[0] % 1000, "float32")

    def losses(compile):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros"), Noise()])
        optimizer, plan = torch.optim.SGD(model.parameters(), 0), Plan(2, compile=compile, seed=0)
        trainer = Trainer(lower(model), lambda output, _: output, optimizer, plan)
        return trainer.run([(torch.ones(2, 1), None)] * 4)["loss"].flatten().tolist(), trainer.compiled

    plain, _ = losses("off")
    assert len(set(plain)) == 4
    assert losses("on") == (plain, False)
