"""Keras 2's behaviour for `Sequential`, `Model.compile` and `Model.fit`."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import keras
import numpy as np
import torch
from keras.src.backend import compute_output_spec
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.trainer import BaseTrainer
from keras.src.utils.python_utils import is_default

from treadle.compat import seeds
from treadle.compat.dataset import Dataset
from treadle.compat.names import export
from treadle.compat.patching import ArgumentMap, Function, monkeypatch
from treadle.engine.data import length_of
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.ipu.keras_extensions import IPURunner
from treadle.keras.data import unpack
from treadle.keras.plain import overrides
from treadle.keras.runner import Runner

_NO_METRICS = SimpleNamespace(update_state=lambda *_, **__: None)


def _as_list(metrics: Any) -> Any:
    return metrics if metrics is None or isinstance(metrics, (list, tuple, dict)) else [metrics]


ArgumentMap(order=("layers", "name")).patch(keras.Sequential)
ArgumentMap(
    order=("optimizer", "loss", "metrics", "loss_weights", "weighted_metrics", "run_eagerly", "steps_per_execution"),
    renamed={"experimental_steps_per_execution": "steps_per_execution"},
    converted={"metrics": _as_list, "weighted_metrics": _as_list, "steps_per_execution": lambda steps: int(steps or 1)},
).patch(BaseTrainer, "compile")
for _owner in (keras.Model, Runner):
    for _method in ("fit", "evaluate", "predict"):
        _loader_arguments = ArgumentMap(hints=("max_queue_size", "use_multiprocessing", "workers"))
        _loader_arguments.patch(_owner, _method, "fit, evaluate, predict")
keras.Model.train_step = torch.enable_grad()(keras.Model.train_step)


def _as_columns(model: Any, inputs: Any) -> Any:
    """Reshape [N] inputs to [N, 1], unless the model's graph has such an input."""
    graph = getattr(model, "_functional", None) or model
    if any(len(declared.shape) == 1 for declared in getattr(graph, "_inputs", ())):
        return inputs
    return keras.tree.map_structure(lambda x: x[:, None] if getattr(x, "ndim", 0) == 1 else x, inputs)


def _with_column_inputs(model: Any, data: Any) -> Any:
    if not isinstance(data, (list, tuple)):
        return _as_columns(model, data)
    return (_as_columns(model, data[0]), *data[1:])


for _method in ("train_step", "test_step", "predict_step"):
    monkeypatch(keras.Model, _method)(lambda step, self, data: step(self, _with_column_inputs(self, data)))


@monkeypatch(IPURunner, "transform_batch")
def _transform_batch(transform: Function, self: Any, batch: Any) -> Any:
    return transform(self, (_as_columns(self.model, batch[0]), batch[1]))


@monkeypatch(Runner, "fit")
@monkeypatch(keras.Model, "fit")
@monkeypatch(keras.Model, "train_on_batch")
def _train_as_compiled(train: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Train the layers that were trainable at `compile`. A GAN's discriminator is often frozen only after that."""
    model = self.model if isinstance(self, Runner) else self
    current = _trainable_state(model)
    _set_trainable(model, vars(model).get("_trainable_at_compile", {}))
    try:
        return train(self, *args, **kwargs)
    finally:
        _set_trainable(model, current)


def _trainable_state(model: Any) -> dict[int, bool]:
    """Return each layer's flag by its `id`. Keras would follow the layers themselves when it saves the model."""
    return {id(layer): layer.trainable for layer in model._flatten_layers()}


def _set_trainable(model: Any, state: dict[int, bool]) -> None:
    for layer in model._flatten_layers():  # A parent comes before its layers, whose flags it overwrites.
        if layer.trainable != (trainable := state.get(id(layer), layer.trainable)):
            layer.trainable = trainable


@monkeypatch(BaseTrainer, "compile")
def _compile(compile: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    compile(self, *args, **kwargs)
    # Pass `training` even if `call` lacks that argument. Otherwise its dropout and batch norms run in inference mode.
    self._call_has_training_arg = True
    vars(self)["_trainable_at_compile"] = _trainable_state(self)
    for optimizer in (self.optimizer, getattr(self.optimizer, "inner_optimizer", None)):
        for name in ("apply_gradients", "minimize") if optimizer else ():
            if getattr(type(optimizer), name).__module__.partition(".")[0] not in ("keras", "treadle"):
                raise UnsupportedError(
                    f"{type(optimizer).__name__} overrides {name}, which `fit` would not call; "
                    "use gradient_transformers, or override `apply`"
                )


@monkeypatch(keras.Sequential, "add")
def _add(add: Function, self: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    if not self._layers and (shape := getattr(layer, "_batch_input_shape", None)):
        add(self, keras.layers.InputLayer(batch_shape=shape, dtype=layer.variable_dtype))
    add(self, layer, *args, **kwargs)


@monkeypatch(keras.Sequential, "build")
def _build(build: Function, self: Any, input_shape: Any = None) -> None:
    """Ignore `input_shape` if the model already has an InputLayer."""
    first = self._layers[0] if self._layers else None
    build(self, first.batch_shape if isinstance(first, keras.layers.InputLayer) else input_shape)


def _graph_property(name: str) -> property:
    """Return an `input` or `output` property that works once a Sequential is built. Keras 3's needs a call first."""
    original = getattr(keras.Sequential, name).fget

    def get(self: Any) -> Any:
        return original(self) if self._functional is None else getattr(self._functional, name)

    return property(get)


keras.Sequential.input, keras.Sequential.output = _graph_property("input"), _graph_property("output")


@monkeypatch(keras.Model, "build")
def _build_by_calling(build: Function, self: Any, input_shape: Any) -> None:
    """If a subclass defines no `build`, create its weights by running `call` on symbolic inputs, as Keras 2 does."""
    if is_default(type(self).build) and not self._called and not all(layer.built for layer in self._layers):
        compute_output_spec(self.call, keras.tree.map_shape_structure(keras.KerasTensor, input_shape))
    build(self, input_shape)


@monkeypatch(keras.Model, "_symbolic_build")
def _symbolic_build(build: Function, self: Any, iterator: Any = None, data_batch: Any = None) -> None:
    """Skip the symbolic build for a model that has no `call`, which is valid with a custom `train_step`."""
    if type(self).call is keras.Model.call:
        return
    if any(self._get_unbuilt_components()[:3]) and not overrides(self, "train_step"):
        data_batch = _with_column_inputs(self, next(iter(iterator))[2][0] if data_batch is None else data_batch)
    build(self, iterator, data_batch)


def _compiled_loss(
    self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None
) -> Any:
    loss = sum(regularization_losses or (), self._compile_loss(y_true, y_pred, sample_weight))
    self._loss_tracker.update_state(loss.detach(), sample_weight=len(keras.tree.flatten(y_pred)[0]))
    return loss


def _metrics_names(self: Any) -> list[str]:
    """Return the loss names, then each metric's name. Keras 3 would list `compile`'s metrics under a single name."""
    compiled = getattr(self, "_compile_metrics", None)
    losses = [self._loss_tracker, *getattr(self._compile_loss, "metrics", ())] if self.compiled else []
    others = [metric.name for metric in self.metrics if metric is not compiled and metric not in losses]
    return [
        *(metric.name for metric in losses if metric),
        *(compiled.result() if compiled and compiled.built else ()),
        *others,
    ]


def _flatten_metrics_in_order(self: Any, logs: dict[str, Any]) -> Any:
    """Order `evaluate`'s results by `metrics_names`. With several outputs, Keras 3 would sort them by name."""
    results = [logs[name] for name in dict.fromkeys([*self.metrics_names, *sorted(logs)]) if name in logs]
    return results[0] if len(results) == 1 else results


def _reset_states(self: Any) -> None:
    for layer in self._flatten_layers():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            layer.reset_state()


keras.Model.reset_states = _reset_states
keras.Model.compiled_loss = _compiled_loss
keras.Model.compiled_metrics = property(lambda self: self._compile_metrics or _NO_METRICS)
keras.Model.metrics_names = property(_metrics_names)
keras.Model._flatten_metrics_in_order = _flatten_metrics_in_order


@monkeypatch(Runner, "fit")
@monkeypatch(keras.Model, "fit")
def _fit_on_one_iterator(fit: Function, self: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Unless an epoch is the whole dataset, Keras 2 never restarts it, and stops at its end. Keras 3 would go on."""
    steps = kwargs.get("steps_per_epoch")
    if isinstance(x, Dataset) and steps not in (None, -1, length_of(x)):

        def run_out() -> NoReturn:
            raise DimensionError(
                f"the dataset has too few batches for steps_per_epoch={steps} in every epoch; "
                "add .repeat(), or leave out steps_per_epoch"
            )

        x = x.concatenate(Dataset.from_tensors(0).flat_map(lambda _: run_out()))
    return fit(self, x, *args, **kwargs)


def _traced_by_tensorflow(phase: str) -> None:
    @monkeypatch(keras.Model, f"make_{phase}_function")
    def make(make_function: Function, self: Any, force: bool = False) -> Any:
        if force or getattr(self, f"{phase}_function") is None:
            make_function(self, force)
            setattr(self, f"{phase}_function", seeds.graph_mode()(getattr(self, f"{phase}_function")))
        return getattr(self, f"{phase}_function")


for _phase in ("train", "test", "predict"):
    _traced_by_tensorflow(_phase)


class _DatasetAdapter(DataAdapter):
    """Feeds a `Dataset` to stock Keras's `fit`, which is used by models built outside an `IPUStrategy` scope."""

    batch_size = None

    def __init__(self, dataset: Dataset, class_weight: Any) -> None:
        self._dataset = dataset
        self._class_weight = class_weight

    def get_torch_dataloader(self) -> Iterator[Any]:
        return (keras.utils.pack_x_y_sample_weight(*unpack(batch, self._class_weight)) for batch in self._dataset)

    @property
    def num_batches(self) -> int | None:
        return length_of(self._dataset)


@monkeypatch(data_adapters, "get_data_adapter")
def _get_data_adapter(get: Function, x: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Any:
    if not isinstance(x, Dataset):
        return get(x, y, sample_weight, **options)
    if y is not None or sample_weight is not None:
        raise InputError("a Dataset must yield its own targets and sample weights; leave out y")
    return _DatasetAdapter(x, options.get("class_weight"))


@export("keras.utils.to_categorical")
def to_categorical(
    y: Any, num_classes: int | None = None, dtype: Any = "float32", *, _keras3: Function = keras.utils.to_categorical
) -> Any:
    return _keras3(np.asarray(y), num_classes).astype(dtype)
