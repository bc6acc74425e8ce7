"""Adapts Keras models: the built-in ones, pretrained ResNets, .keras files, and those from a user's function."""

import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from treadle.keras import lower  # Imported before Keras, so that a wrong KERAS_BACKEND gets our error.

import keras  # isort: skip

from treadle import files
from treadle.engine.core import Program, with_retries
from treadle.engine.plan import PRECISIONS
from treadle.errors import InputError, UnsupportedError
from treadle.keras.graph import functional_of, producer_of
from treadle.vision.data.catalog import Shape
from treadle.vision.data.splits.lineage import CARD_MEMBER
from treadle.vision.job import Job
from treadle.vision.models.factory import ModelFactory, configure_batch_norm
from treadle.vision.networks import onnx_export, user_function
from treadle.vision.networks.adapters import resnet_weights
from treadle.vision.networks.input_format import InputFormat
from treadle.vision.networks.model_card import ModelCard, standardise_epsilon
from treadle.vision.networks.network import LinearHead, Network, describe_head, frozen_layers, is_softmax, noise_images
from treadle.vision.networks.normalisation import detect_normalisation, first_layer_input
from treadle.vision.networks.pretrained.weights import Pretrained
from treadle.vision.options.values import NO_WEIGHTS, NormLayer
from treadle.vision.scoring.regression import Regression

if TYPE_CHECKING:
    from onnx import ModelProto

_FINAL_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
"""The class names of the layers and operations that may follow the head."""
_SCALING_LAYERS = keras.layers.Rescaling, keras.layers.Normalization
_ACTIVATION = "treadle_activation"
"""The name of the first layer that `_with_activation` appends."""
_LARGE_WEIGHT = 100
_TORCH_NORM = NormLayer(name="batch_norm", momentum=0.9)


class KerasNetwork(Network):
    """A single-label `model` ends in its softmax. Any other ends in its head, and `save` appends the activation."""

    suffix = ".keras"

    def __init__(self, model: keras.Model, card: ModelCard, notes: tuple[str, ...] = (), *, pretrained: bool) -> None:
        self.model = model
        self._last_layer = [layer for layer in model.layers if layer.weights][-1]
        last = [layer for layer in self._last_layer._flatten_layers() if layer._trainable_variables][-1:]
        head = [variable.value for layer in last for variable in layer.weights]
        super().__init__(card, lower(model, logits=card.task == "single-label"), head, notes, pretrained=pretrained)

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(layer, keras.layers.BatchNormalization) for layer in self.model._flatten_layers())

    def linear_head(self) -> LinearHead | None:
        is_output = producer_of(self.model.outputs[0])[0] is self._last_layer
        dense = is_output and type(self._last_layer) is keras.layers.Dense and len(self.head) == 2
        return LinearHead(self.head[0].T, self.head[1]) if dense else None

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        return with_retries(self._infer, self._backbone, pixels).flatten(1)

    @cached_property
    def _backbone(self) -> Program:
        if self.linear_head() is None:
            raise UnsupportedError(f"{self.card.model_name} does not end in a Dense layer, so it has no features")
        return lower(keras.Model(self.model.inputs[0], producer_of(self.model.outputs[0])[1][0]))

    def freeze(self, depth: float) -> None:
        if depth == 1:
            return
        others = [layer for layer in self.model.layers if layer is not self._last_layer]
        for layer in frozen_layers([*_weighted_layers(others)], depth) if depth else others:
            layer.trainable = False
        self.program = lower(self.model, logits=self.card.task == "single-label")

    def save(self, path: Path) -> None:
        with files.atomic_write(path) as scratch:
            _with_activation(_recast(self.model, "float32", self.card.shape), self.card).save(scratch)
            with zipfile.ZipFile(scratch, "a") as archive:
                archive.writestr(CARD_MEMBER, self.card.to_json())

    def to_onnx(self) -> "ModelProto":
        return onnx_export.to_onnx(self.logits, self.card)


def built_in(job: Job, name: str) -> KerasNetwork:
    keras.utils.set_random_seed(job.recipe.seed)
    card = ModelCard.for_job(job, name, InputFormat())
    options: dict[str, Any] = {"norm_layer": job.recipe.norm_layer, "preprocessing": partial(_normalise, card)}
    with _job_dtype_policy(job):
        model = ModelFactory.create_model(name, card.shape, len(card.class_names), **options)
        if card.task != "single-label":
            model = _with_head(model, card, ())[0]
    return KerasNetwork(model, card, pretrained=False)


def pretrained_resnet(job: Job, weights: Pretrained) -> KerasNetwork:
    keras.utils.set_random_seed(job.recipe.seed)
    name, norm = resnet_weights.name_of(weights), _batch_norm_option(job) or _TORCH_NORM
    if job.recipe.model_name not in (None, name):
        raise InputError(f"{weights.name} is a {name}, but model-name={job.recipe.model_name}; leave that out")
    card = ModelCard.for_job(job, name, weights.input_format or InputFormat((224, 224), 3))
    with _job_dtype_policy(job):
        model = resnet_weights.build(weights, keras.Input(card.shape, name="images"), partial(_normalise, card), norm)
        model, note = _with_head(model, card, None)
    return KerasNetwork(model, card, (note,), pretrained=True)


def from_file(job: Job, path: Path) -> KerasNetwork:
    keras.utils.set_random_seed(job.recipe.seed)
    model, old_card = _read(path, trust=False)
    if old_card is None:
        return from_model(job, model, str(path))
    card = old_card.for_next_run(job, path)
    model = _recast(model, PRECISIONS[job.plan.precision][1], card.shape)
    model.trainable = True
    with _job_dtype_policy(job):
        model, note = _with_head(model, card, old_card.names_for(card.task))
    return _make_network(job, model, card, (note,), pretrained=True)


def from_model(job: Job, model: keras.Model, name: str) -> KerasNetwork:
    """Adapt a user's model: prepend normalisation, unless it has its own, and end it with the task's head."""
    graph, recipe = functional_of(model), job.recipe
    if graph and (len(graph.inputs) != 1 or len(graph.outputs) != 1 or len(graph.inputs[0].shape) != 4):
        raise InputError(f"{name} needs one input of shape (batch, height, width, channels), and one output")
    height, width, channels = graph.inputs[0].shape[1:] if graph else (None, None, None)
    input_format = InputFormat((height, width) if height and width else None, channels)
    card = ModelCard.for_job(job, name, input_format)
    scalers = [layer for layer in model._flatten_layers() if isinstance(layer, _SCALING_LAYERS)]
    add_scaling = recipe.sets_normalisation or not scalers
    notes = [] if add_scaling else [f"feeding it pixels from 0 to 255, since its layer {scalers[0].name} scales them"]
    if graph:
        model = _recast(model, PRECISIONS[job.plan.precision][1], card.shape)
    with _job_dtype_policy(job), _as_input_error(name):
        model(noise_images(card.shape), training=False)  # Builds the model if it is unbuilt.
        keras.saving.serialize_keras_object(model)  # Refuse an unsaveable model before training it.
        if not (scalers or recipe.sets_normalisation):
            ones, layers = torch.ones(2, *card.shape), [*_weighted_layers(model.layers)]
            input_format, notes = detect_normalisation(
                input_format, lambda value: first_layer_input(layers, lambda: model(ones * value, training=False))
            )
            card = ModelCard.for_job(job, name, input_format)
        trained = recipe.weights != NO_WEIGHTS and (recipe.freeze_backbone or _is_trained(model))
        images = keras.Input(card.shape, name="images")
        model, note = _with_head(model, card, None, (images, _normalise(card, images) if add_scaling else images))
    return _make_network(job, model, card, (*notes, note), pretrained=trained)


def load(path: Path, *, trust: bool) -> KerasNetwork:
    model, card = _read(path, trust=trust)
    if card is None:
        raise InputError(f"{path} was not written by treadle, so its classes are unknown")
    return KerasNetwork(model, card, pretrained=True)


def load_keras_2_weights(network: Network, path: Path) -> None:
    """Load a weights-only HDF5 file of Graphcore's application, by layer name."""
    import h5py

    if not isinstance(network, KerasNetwork):
        raise InputError(f"{path} holds Keras weights, but the model is not a Keras model")
    with _as_input_error(str(path)), h5py.File(path) as file:
        for layer in network.model.layers:
            if layer.weights:
                group = file[layer.name]
                layer.set_weights([group[name][...] for name in group.attrs["weight_names"]])


def _make_network(
    job: Job, model: keras.Model, card: ModelCard, notes: tuple[str, ...], *, pretrained: bool
) -> KerasNetwork:
    if norm := _batch_norm_option(job):
        for layer in model._flatten_layers():
            if type(layer) is keras.layers.BatchNormalization:
                configure_batch_norm(norm, layer)
    return KerasNetwork(model, card, notes, pretrained=pretrained)


def _batch_norm_option(job: Job) -> NormLayer | None:
    if job.recipe.norm_layer and job.recipe.norm_layer.name == "group_norm":
        raise InputError("norm-layer=group_norm works only with a built-in model that starts from random weights")
    return job.recipe.norm_layer


def _read(path: Path, *, trust: bool) -> tuple[keras.Model, ModelCard | None]:
    """Load a .keras file in safe mode. Retry with custom layers and lambdas if a trusted user function built it."""
    with _as_input_error(str(path)):
        with zipfile.ZipFile(path) as archive:
            card = ModelCard.read(archive.read(CARD_MEMBER), path) if CARD_MEMBER in archive.namelist() else None
        try:
            return _without_activation(keras.saving.load_model(path, compile=False, safe_mode=True), card), card
        except (TypeError, ValueError):
            if card is None or not user_function.is_function_name(card.model_name):
                raise
        user_function.check_trusted(card, path, trust=trust)
        module = user_function.module_of(card.model_name)
        custom_objects = {name: value for name, value in vars(module).items() if callable(value)}
        model = keras.saving.load_model(path, custom_objects, compile=False, safe_mode=False)
        return _without_activation(model, card), card


def _with_activation(model: keras.Model, card: ModelCard) -> keras.Model:
    """Return a model that gives calibrated probabilities, or values in the data's units, when loaded in Keras."""
    if _ends_in_own_softmax(card):
        return model
    with _dtype_policy("float32"):
        if isinstance(task := card.make_task(), Regression):
            x = keras.layers.Rescaling([*task.std], [*task.mean], name=_ACTIVATION)(model.outputs[0])
            if any(task.graded):
                x = x - keras.layers.Rescaling(task.pull, name=f"{_ACTIVATION}_pull")(keras.ops.sin(x * math.tau))
        else:
            is_single, x = card.task == "single-label", keras.layers.Identity(name=_ACTIVATION)(model.outputs[0])
            x = keras.ops.divide(keras.ops.log(x) if is_single else x, card.temperature)
            x = keras.layers.Activation("softmax" if is_single else "sigmoid", name=f"{_ACTIVATION}_output")(x)
    return keras.Model(model.inputs[0], x, name=model.name)


def _ends_in_own_softmax(card: ModelCard) -> bool:
    return card.task == "single-label" and card.temperature == 1


def _without_activation(model: keras.Model, card: ModelCard | None) -> keras.Model:
    if card is None or _ends_in_own_softmax(card):
        return model
    return keras.Model(model.inputs[0], model.get_layer(_ACTIVATION).input, name=model.name)


def _normalise(card: ModelCard, images: keras.KerasTensor) -> keras.KerasTensor:
    if not card.standardise_images:
        return keras.layers.Rescaling(card.scale, card.offset, name="normalise")(images)
    epsilon = standardise_epsilon(math.prod(card.shape))
    standardise = keras.layers.LayerNormalization([1, 2, 3], epsilon, False, False, name="standardise")
    return standardise(keras.layers.Rescaling(1 / 255, name="normalise")(images))


def _with_head(
    model: keras.Model, card: ModelCard, old_classes: tuple[str, ...] | None, inputs: tuple[Any, Any] | None = None
) -> tuple[keras.Model, str]:
    """Return a model that ends in a head for the card's outputs, and a note for the user about its head.

    Args:
        old_classes: The classes of the existing head. If they are unknown, a head of the right size is kept.
        inputs: (a new `Input`, its preprocessed form). If given, the model is called on the second tensor.
    """
    names, classes, is_single = card.class_names, len(card.class_names), card.task == "single-label"
    model, old = _without_head(model)
    images, x = (inputs[0], model(inputs[1])) if inputs else (model.inputs[0], model.outputs[0])

    with torch.no_grad():
        probabilities = old is None and is_softmax(model(noise_images(card.shape), training=False))
    if old is None and x.shape[1:] == (classes,) and old_classes in (None, names):
        if not is_single:
            _check_unbounded(model, card)
            return keras.Model(images, x, name=model.name), describe_head(names, card)
        x = keras.ops.log(keras.ops.maximum(x, 1e-30)) if probabilities else x
        return keras.Model(images, keras.layers.Softmax()(x), name=model.name), describe_head(names, card)
    if probabilities or len(x.shape) not in (2, 4):
        raise InputError(
            f"{card.model_name} outputs {x.shape[1:]}, not {card.outputs_text}, and has no Dense to replace"
        )
    x = keras.layers.GlobalAveragePooling2D()(x) if len(x.shape) == 4 else x
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    head_name = old.name if old else "predictions"
    head = keras.layers.Dense(classes, "softmax" if is_single else None, kernel_initializer=initializer, name=head_name)
    model = keras.Model(images, head(x), name=model.name)
    if old is None:
        return model, describe_head((), card)
    old_head = LinearHead.of(old.weights[0].value.T, old.bias.value if old.use_bias else None)
    if old_classes is None:
        old_head = old_head.to_two_logits() if is_single and (old.units, classes) == (1, 2) else old_head
        old_classes = names if len(old_head.bias) == classes else ()
    if kept := old_head.for_classes(old_classes, names):
        LinearHead(head.weights[0].value.T, head.bias.value).assign(kept)
    return model, describe_head(old_classes, card)


@torch.no_grad()
def _check_unbounded(model: keras.Model, card: ModelCard) -> None:
    """Refuse a subclassed model that ends in an activation. Its outputs stay bounded as its last weights move."""
    last, outputs = model.trainable_weights[-1].value, []
    saved = last.clone()
    for value in (-_LARGE_WEIGHT, _LARGE_WEIGHT):
        last.fill_(value)
        outputs.append(model(noise_images(card.shape), training=False))
    last.copy_(saved)
    if (both := torch.cat(outputs)).min() >= -1 or both.max() <= 1:
        raise InputError(f"{card.model_name} ends in an activation, which {card.task} cannot use; remove it")


def _without_head(model: keras.Model) -> tuple[keras.Model, keras.layers.Dense | None]:
    """Split the model into its body and its final Dense, which may be nested. Return (model, None) if it has none."""
    if (graph := functional_of(model)) is None:
        return model, None
    layer, sources = producer_of(graph.outputs[0])
    while isinstance(layer, keras.layers.Activation) or type(layer).__name__ in _FINAL_ACTIVATIONS:
        layer, sources = producer_of(sources[0])
    if type(layer) is keras.layers.Dense and len(sources[0].shape) == 2:
        if sources[0] is graph.inputs[0]:
            sources = [keras.layers.Identity()(sources[0])]
        return keras.Model(graph.inputs[0], sources[0], name=model.name), layer
    if isinstance(layer, keras.Model) and len(sources) == 1:
        inner, head = _without_head(layer)
        if head is not None:
            return keras.Model(graph.inputs[0], inner(sources[0]), name=model.name), head
    return model, None


def _weighted_layers(layers: Iterable[keras.Layer]) -> Iterator[keras.Layer]:
    for layer in layers:
        if layer._trainable_variables:
            yield layer
        yield from _weighted_layers(layer._flatten_layers(include_self=False, recursive=False))


def _is_trained(model: keras.Model) -> bool:
    """Guess whether the model is trained. In an untrained norm layer, all the elements of gamma are equal."""
    scales = [variable.value for variable in model.weights if variable.name == "gamma"]
    return any(bool((scale != scale.flatten()[0]).any()) for scale in scales)


def _recast(model: keras.Model, dtype: str, shape: Shape) -> keras.Model:
    """Return the model with this dtype in every layer and this input shape, cloning it only if necessary."""
    policies = {layer.dtype_policy.name for layer in model._flatten_layers() if not isinstance(layer, keras.Model)}
    sides = zip(model.inputs[0].shape[1:], shape, strict=True)
    if policies <= {dtype} and all(old in (None, new) for old, new in sides):
        return model

    def clone(layer: keras.Layer) -> keras.Layer:
        return type(layer).from_config(layer.get_config() | {"dtype": dtype})

    with _as_input_error(f"{model.name}, as {dtype} for {'x'.join(map(str, shape))} images,"), _dtype_policy(dtype):
        images = keras.Input(shape, name=model.inputs[0].name)
        copy = keras.models.clone_model(model, images, clone_function=clone, recursive=True)
        copy.set_weights(model.get_weights())
    return copy


def _job_dtype_policy(job: Job) -> Any:
    return _dtype_policy(PRECISIONS[job.plan.precision][1])


@contextmanager
def _dtype_policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


@contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    """Turn Keras's errors about a user's model, which can be pages long, into a one-line `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, OSError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) in files.NO_SPACE:  # Not the model's fault: unzipping it filled the disk.
            raise
        lines = re.sub(r"\x1b\[\d+m", "", str(error)).strip().splitlines()
        raise InputError(f"{name} cannot be used: {' '.join(lines[:3])[:400]}") from error
