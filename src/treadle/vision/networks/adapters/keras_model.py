"""Keras models: the built-in ones, pretrained ResNets, .keras files, and what a function returns."""

import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from treadle.keras import lower  # Before Keras itself, so that a wrong backend is reported.

import keras  # isort: skip

from treadle import files
from treadle.engine.core import Program, with_retries
from treadle.engine.plan import PRECISIONS
from treadle.errors import InputError, UnsupportedError
from treadle.keras.graph import functional_of, maker_of
from treadle.vision.data.catalog import Shape
from treadle.vision.data.splits.lineage import CARD_MEMBER
from treadle.vision.job import Job
from treadle.vision.models.factory import ModelFactory, follow
from treadle.vision.networks import factories, onnx_export
from treadle.vision.networks.adapters import resnet_weights
from treadle.vision.networks.card import Card, least_variance
from treadle.vision.networks.input_format import Habits, first_input
from treadle.vision.networks.network import Linear, Network, are_probabilities, frozen_part, head_note, probe
from treadle.vision.networks.pretrained.weights import Pretrained
from treadle.vision.options.values import NO_WEIGHTS, NormLayer

if TYPE_CHECKING:
    from onnx import ModelProto

_ENDINGS = ("Softmax", "LogSoftmax", "Sigmoid")
"""Layers and operations, by the name of their class."""
_TORCH_NORM = NormLayer(name="batch_norm", momentum=0.9)


class KerasNetwork(Network):
    suffix = ".keras"

    def __init__(self, model: keras.Model, card: Card, notes: tuple[str, ...] = (), *, pretrained: bool) -> None:
        self.model = model
        self._top = [layer for layer in model.layers if layer.weights][-1]
        last = [layer for layer in self._top._flatten_layers() if layer._trainable_variables][-1:]
        head = [variable.value for layer in last for variable in layer.weights]
        super().__init__(card, lower(model, logits=True), head, notes, pretrained=pretrained)

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(layer, keras.layers.BatchNormalization) for layer in self.model._flatten_layers())

    def linear(self) -> Linear | None:
        ends = maker_of(self.model.outputs[0])[0] is self._top
        dense = ends and type(self._top) is keras.layers.Dense and len(self.head) == 2
        return Linear(self.head[0].T, self.head[1]) if dense else None

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        return with_retries(self._infer, self._backbone, pixels).flatten(1)

    @cached_property
    def _backbone(self) -> Program:
        if self.linear() is None:
            raise UnsupportedError(f"{self.card.model_name} does not end in a Dense layer, so it has no features")
        return lower(keras.Model(self.model.inputs[0], maker_of(self.model.outputs[0])[1][0]))

    def freeze(self, depth: float) -> None:
        if depth == 1:
            return
        others = [layer for layer in self.model.layers if layer is not self._top]
        for layer in frozen_part([*_weighted(others)], depth) if depth else others:
            layer.trainable = False
        self.program = lower(self.model, logits=True)

    def save(self, path: Path) -> None:
        with files.replacing(path) as scratch:
            _recast(self.model, "float32", self.card.shape).save(scratch)
            with zipfile.ZipFile(scratch, "a") as archive:
                archive.writestr(CARD_MEMBER, self.card.to_json())

    def to_onnx(self) -> "ModelProto":
        return onnx_export.to_onnx(self.logits, self.card)


def built_in(job: Job, name: str) -> KerasNetwork:
    card = Card.for_job(job, name, Habits())
    with _building(job):
        model = ModelFactory.create_model(
            name,
            card.shape,
            len(card.class_names),
            norm_layer=job.recipe.norm_layer,
            preprocessing=partial(_normalise, card),
        )
    return KerasNetwork(model, card, pretrained=False)


def pretrained_resnet(job: Job, weights: Pretrained) -> KerasNetwork:
    name, norm = resnet_weights.name_of(weights), _batch_norm(job) or _TORCH_NORM
    if job.recipe.model_name not in (None, name):
        raise InputError(f"{weights.name} is a {name}, but model-name={job.recipe.model_name}; leave that out")
    card = Card.for_job(job, name, weights.habits or Habits((224, 224), 3))
    with _building(job):
        model = resnet_weights.build(weights, keras.Input(card.shape, name="images"), partial(_normalise, card), norm)
        model, note = _with_head(model, card, None)
    return KerasNetwork(model, card, (note,), pretrained=True)


def from_file(job: Job, path: Path) -> KerasNetwork:
    model, earlier = _read(path, trust=False)
    if earlier is None:
        return from_model(job, model, str(path))
    card = earlier.continued(job, path)
    model = _recast(model, PRECISIONS[job.plan.precision][1], card.shape)
    model.trainable = True
    with _building(job):
        model, note = _with_head(model, card, earlier.class_names)
    return _finish(job, model, card, (note,), pretrained=True)


def from_model(job: Job, model: keras.Model, name: str) -> KerasNetwork:
    """Put the normalisation in front of someone's model, unless it has its own, and a softmax head behind."""
    graph, recipe = functional_of(model), job.recipe
    if graph and (len(graph.inputs) != 1 or len(graph.outputs) != 1 or len(graph.inputs[0].shape) != 4):
        raise InputError(f"{name} needs one input of shape (batch, height, width, channels), and one output")
    height, width, channels = graph.inputs[0].shape[1:] if graph else (None, None, None)
    habits = Habits((height, width) if height and width else None, channels)
    card = Card.for_job(job, name, habits)
    own = [layer for layer in model._flatten_layers() if isinstance(layer, _NORMALISING)]
    normalised = recipe.states_normalisation or not own
    notes = [] if normalised else [f"it gets pixels from 0 to 255, since it has the layer {own[0].name}"]
    if graph:
        model = _recast(model, PRECISIONS[job.plan.precision][1], card.shape)
    with _building(job), _blaming(name):
        model(probe(card.shape), training=False)  # Builds it, if it is not.
        keras.saving.serialize_keras_object(model)  # One that cannot be saved is refused before it is trained.
        if not (own or recipe.states_normalisation):
            flat, layers = torch.ones(2, *card.shape), [*_weighted(model.layers)]
            habits, notes = habits.with_own_normalisation(
                lambda value: first_input(layers, lambda: model(flat * value, training=False))
            )
            card = Card.for_job(job, name, habits)
        trained = recipe.weights != NO_WEIGHTS and (recipe.freeze_backbone or _is_trained(model))
        images = keras.Input(card.shape, name="images")
        model, note = _with_head(model, card, None, (images, _normalise(card, images) if normalised else images))
    return _finish(job, model, card, (*notes, note), pretrained=trained)


def load(path: Path, *, trust: bool) -> KerasNetwork:
    model, card = _read(path, trust=trust)
    if card is None:
        raise InputError(f"{path} was not written by treadle, so its classes are unknown")
    return KerasNetwork(model, card, pretrained=True)


def seed(job: Job) -> None:
    keras.utils.set_random_seed(job.recipe.seed)


def load_keras_2_weights(network: Network, path: Path) -> None:
    """Load a weights-only HDF5 file of Graphcore's application, by layer name."""
    import h5py

    if not isinstance(network, KerasNetwork):
        raise InputError(f"{path} holds Keras weights, but the model is not a Keras model")
    with _blaming(str(path)), h5py.File(path) as file:
        for layer in network.model.layers:
            if layer.weights:
                group = file[layer.name]
                layer.set_weights([group[name][...] for name in group.attrs["weight_names"]])


_NORMALISING = keras.layers.Rescaling, keras.layers.Normalization


def _finish(job: Job, model: keras.Model, card: Card, notes: tuple[str, ...], *, pretrained: bool) -> KerasNetwork:
    if norm := _batch_norm(job):
        for layer in model._flatten_layers():
            if type(layer) is keras.layers.BatchNormalization:
                follow(norm, layer)
    return KerasNetwork(model, card, notes, pretrained=pretrained)


def _batch_norm(job: Job) -> NormLayer | None:
    if job.recipe.norm_layer and job.recipe.norm_layer.name == "group_norm":
        raise InputError("norm-layer=group_norm is for the built-in models, from random weights")
    return job.recipe.norm_layer


def _read(path: Path, *, trust: bool) -> tuple[keras.Model, Card | None]:
    """Load in safe mode. Only a model whose own code is trusted gets that code's layers, and its lambdas."""
    with _blaming(str(path)):
        with zipfile.ZipFile(path) as archive:
            card = Card.read(archive.read(CARD_MEMBER), path) if CARD_MEMBER in archive.namelist() else None
        try:
            return keras.saving.load_model(path, compile=False, safe_mode=True), card
        except (TypeError, ValueError):
            if card is None or not factories.is_factory(card.model_name):
                raise
        factories.check_trusted(card, path, trust=trust)
        own = {name: value for name, value in vars(factories.module_of(card.model_name)).items() if callable(value)}
        return keras.saving.load_model(path, own, compile=False, safe_mode=False), card


def _normalise(card: Card, images: keras.KerasTensor) -> keras.KerasTensor:
    if not card.standardise_images:
        return keras.layers.Rescaling(card.scale, card.offset, name="normalise")(images)
    epsilon = least_variance(math.prod(card.shape))
    standardise = keras.layers.LayerNormalization([1, 2, 3], epsilon, False, False, name="standardise")
    return standardise(keras.layers.Rescaling(1 / 255, name="normalise")(images))


def _with_head(
    model: keras.Model, card: Card, earlier: tuple[str, ...] | None, front: tuple[Any, Any] | None = None
) -> tuple[keras.Model, str]:
    """Return a model that ends in a softmax over the card's classes, and a note on its head.

    Args:
        earlier: The classes of its head. If they are unknown, a head of the right size stays.
        front: A new input, and what the model is to be given of it.
    """
    names, classes = card.class_names, len(card.class_names)
    model, old = _without_head(model)
    images, x = (front[0], model(front[1])) if front else (model.inputs[0], model.outputs[0])

    with torch.no_grad():
        probabilities = old is None and are_probabilities(model(probe(card.shape), training=False))
    if old is None and x.shape[1:] == (classes,) and earlier in (None, names):
        x = keras.ops.log(keras.ops.maximum(x, 1e-30)) if probabilities else x
        return keras.Model(images, keras.layers.Softmax()(x), name=model.name), head_note(names, names)
    if probabilities or len(x.shape) not in (2, 4):
        raise InputError(
            f"{card.model_name} gives {x.shape[1:]} for {classes} classes, and has no last Dense to replace"
        )
    x = keras.layers.GlobalAveragePooling2D()(x) if len(x.shape) == 4 else x
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    head = keras.layers.Dense(
        classes, "softmax", kernel_initializer=initializer, name=old.name if old else "predictions"
    )
    model = keras.Model(images, head(x), name=model.name)
    if old is None:
        return model, head_note((), names)
    rows = Linear.of(old.weights[0].value.T, old.bias.value if old.use_bias else None)
    rows = rows.for_two_classes() if (old.units, classes) == (1, 2) else rows
    earlier = earlier or (names if len(rows.bias) == classes else ())
    if kept := rows.carried_over(earlier, names):
        Linear(head.weights[0].value.T, head.bias.value).assign(kept)
    return model, head_note(earlier, names)


def _without_head(model: keras.Model) -> tuple[keras.Model, keras.layers.Dense | None]:
    """Return the model up to its last Dense, which may be inside nested models, and that layer."""
    if (graph := functional_of(model)) is None:
        return model, None
    layer, sources = maker_of(graph.outputs[0])
    while isinstance(layer, keras.layers.Activation) or type(layer).__name__ in _ENDINGS:
        layer, sources = maker_of(sources[0])
    if type(layer) is keras.layers.Dense and len(sources[0].shape) == 2:
        if sources[0] is graph.inputs[0]:
            sources = [keras.layers.Identity()(sources[0])]
        return keras.Model(graph.inputs[0], sources[0], name=model.name), layer
    if isinstance(layer, keras.Model) and len(sources) == 1:
        inner, head = _without_head(layer)
        if head is not None:
            return keras.Model(graph.inputs[0], inner(sources[0]), name=model.name), head
    return model, None


def _weighted(layers: Iterable[keras.Layer]) -> Iterator[keras.Layer]:
    """Yield the layers that have weights of their own, in order."""
    for layer in layers:
        if layer._trainable_variables:
            yield layer
        yield from _weighted(layer._flatten_layers(include_self=False, recursive=False))


def _is_trained(model: keras.Model) -> bool:
    """A new model's norms scale every channel alike."""
    scales = [variable.value for variable in model.weights if variable.name == "gamma"]
    return any(bool((scale != scale.flatten()[0]).any()) for scale in scales)


def _recast(model: keras.Model, dtype: str, shape: Shape) -> keras.Model:
    """Return the model, or a copy with this type in every layer and this input shape."""
    policies = {layer.dtype_policy.name for layer in model._flatten_layers() if not isinstance(layer, keras.Model)}
    if policies <= {dtype} and all(
        own in (None, side) for own, side in zip(model.inputs[0].shape[1:], shape, strict=True)
    ):
        return model

    def clone(layer: keras.Layer) -> keras.Layer:
        return type(layer).from_config(layer.get_config() | {"dtype": dtype})

    with _blaming(f"{model.name}, as {dtype} for {'x'.join(map(str, shape))} images,"), _policy(dtype):
        images = keras.Input(shape, name=model.inputs[0].name)
        copy = keras.models.clone_model(model, images, clone_function=clone, recursive=True)
        copy.set_weights(model.get_weights())
    return copy


def _building(job: Job) -> Any:
    return _policy(PRECISIONS[job.plan.precision][1])


@contextmanager
def _policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Keras's errors about someone's model run to pages."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, OSError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) in files.NO_SPACE:  # Keras unpacks a model to read it.
            raise
        lines = re.sub(r"\x1b\[\d+m", "", str(error)).strip().splitlines()
        raise InputError(f"{name} cannot be used: {' '.join(lines[:3])[:400]}") from error
