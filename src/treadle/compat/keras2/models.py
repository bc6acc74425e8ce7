"""`Sequential`, `compile`, and what `fit` takes."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import torch
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.trainer import BaseTrainer

from treadle.compat.dataset import Dataset
from treadle.compat.keras2.spelling import Function, Spelling, around
from treadle.compat.names import export
from treadle.engine.infeed import length_of
from treadle.errors import InputError, UnsupportedError
from treadle.keras.data import unpack
from treadle.keras.runner import Runner


def _listed(metrics: Any) -> Any:
    return metrics if metrics is None or isinstance(metrics, (list, tuple, dict)) else [metrics]


Spelling(order=("layers", "name")).teach(keras.Sequential)
Spelling(
    order=("optimizer", "loss", "metrics", "loss_weights", "weighted_metrics", "run_eagerly", "steps_per_execution"),
    renamed={"experimental_steps_per_execution": "steps_per_execution"},
    converted={"metrics": _listed, "weighted_metrics": _listed, "steps_per_execution": lambda steps: int(steps or 1)},
).teach(BaseTrainer, "compile")
for _owner in (keras.Model, Runner):
    for _method in ("fit", "evaluate", "predict"):
        _loading = Spelling(hints=("max_queue_size", "use_multiprocessing", "workers"))
        _loading.teach(_owner, _method, "fit, evaluate, predict")
Spelling(renamed={"on_batch_begin": "on_train_batch_begin", "on_batch_end": "on_train_batch_end"}).teach(
    keras.callbacks.LambdaCallback
)
keras.Model.train_step = torch.enable_grad()(keras.Model.train_step)


@around(BaseTrainer, "compile")
def _compile(compile: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    compile(self, *args, **kwargs)
    for optimizer in (self.optimizer, getattr(self.optimizer, "inner_optimizer", None)):
        for name in ("apply_gradients", "minimize") if optimizer else ():
            if getattr(type(optimizer), name).__module__.partition(".")[0] not in ("keras", "treadle"):
                raise UnsupportedError(
                    f"{type(optimizer).__name__} overrides {name}, which `fit` would not call; "
                    "use gradient_transformers, or override `apply`"
                )


@around(keras.Sequential, "add")
def _add(add: Function, self: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    if not self._layers and (shape := getattr(layer, "_batch_input_shape", None)):
        add(self, keras.layers.InputLayer(batch_shape=shape, dtype=layer.variable_dtype))
    add(self, layer, *args, **kwargs)


@around(keras.Sequential, "build")
def _build(build: Function, self: Any, input_shape: Any = None) -> None:
    """A model that knows its input shape keeps it."""
    first = self._layers[0] if self._layers else None
    build(self, first.batch_shape if isinstance(first, keras.layers.InputLayer) else input_shape)


def _reset_states(self: Any) -> None:
    for layer in self._flatten_layers():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            layer.reset_state()


keras.Model.reset_states = _reset_states


class _DatasetAdapter(DataAdapter):
    """For Keras's own `fit`, which is what a model outside an `IPUStrategy` scope runs."""

    def __init__(self, dataset: Dataset, class_weight: Any) -> None:
        self._dataset = dataset
        self._class_weight = class_weight

    def get_torch_dataloader(self) -> Iterator[Any]:
        return (keras.utils.pack_x_y_sample_weight(*unpack(batch, self._class_weight)) for batch in self._dataset)

    @property
    def num_batches(self) -> int | None:
        return length_of(self._dataset)

    @property
    def batch_size(self) -> None:
        return None


@around(data_adapters, "get_data_adapter")
def _get_data_adapter(get: Function, x: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Any:
    if not isinstance(x, Dataset):
        return get(x, y, sample_weight, **options)
    if y is not None or sample_weight is not None:
        raise InputError("a Dataset must yield its own targets and sample weights; leave out y")
    return _DatasetAdapter(x, options.get("class_weight"))


@export("keras.utils.to_categorical")
def to_categorical(
    y: Any, num_classes: int | None = None, dtype: Any = "float32", *, _keras: Function = keras.utils.to_categorical
) -> Any:
    return _keras(np.asarray(y), num_classes).astype(dtype)
