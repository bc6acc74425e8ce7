"""Builds the built-in Keras models by name."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.keras.context import POOLED  # Imported before Keras, so that a wrong KERAS_BACKEND gets our error.

import keras  # isort: skip

from treadle.errors import DimensionError, join_or
from treadle.vision.models.architectures import Norm, basic_block, bottleneck, cifar_resnet, resnet, small_cnn, toy
from treadle.vision.models.pipeline import configure_model
from treadle.vision.options.values import NormLayer

_IMAGENET = (224, 224, 3), 1000
_CIFAR = (32, 32, 3), 10
_EPSILON = 1.001e-5


@dataclass(frozen=True)
class Architecture:
    """A built-in model. Call it to build one, with the arguments of `ModelFactory.create_model`."""

    name: str
    body: Callable[[keras.KerasTensor, int, Norm], keras.KerasTensor]
    input_shape: Sequence[int]
    classes: int

    def __call__(
        self,
        input_shape: Sequence[int] | None = None,
        classes: int | None = None,
        weights: str | os.PathLike[str] | None = None,
        *,
        norm_layer: Mapping[str, Any] | NormLayer | None = None,
        preprocessing: Callable[[keras.KerasTensor], keras.KerasTensor] | None = None,
    ) -> keras.Model:
        norm = partial(make_norm, NormLayer.model_validate(norm_layer or {}))
        images = keras.Input(tuple(self.input_shape if input_shape is None else input_shape), name="images")
        prepared = images if preprocessing is None else preprocessing(images)
        probabilities = self.body(prepared, self.classes if classes is None else classes, norm)
        model = keras.Model(images, probabilities, name=self.name)
        if weights is not None:
            model.load_weights(weights)
        return model


def make_norm(settings: NormLayer, name: str, epsilon: float = _EPSILON, **options: Any) -> Callable[[Any], Any]:
    if settings.name == "group_norm":
        return partial(_group_norm, settings, name.replace("bn", "gn"), epsilon=epsilon, **options)
    return configure_batch_norm(settings, keras.layers.BatchNormalization(epsilon=epsilon, name=name, **options))


def configure_batch_norm(settings: NormLayer, layer: keras.layers.BatchNormalization) -> keras.Layer:
    """Apply `--norm-layer`: set the momentum, and whether moving statistics are updated once per weight update."""
    layer.momentum = settings.momentum
    setattr(layer, POOLED, settings.name == "custom_batch_norm")
    return layer


def _group_norm(settings: NormLayer, name: str, x: keras.KerasTensor, **options: Any) -> keras.KerasTensor:
    channels, divisor = x.shape[-1], settings.num_groups or settings.channels_per_group or 1
    if channels % divisor:
        option = "num_groups" if settings.num_groups else "channels_per_group"
        raise DimensionError(f"norm-layer.{option}={divisor} does not divide the {channels} channels of {name}")
    return keras.layers.GroupNormalization(settings.num_groups or channels // divisor, name=name, **options)(x)


ToyModel = Architecture("toy_model", partial(toy, normalised=False), *_CIFAR)
ToyModelBn = Architecture("toy_model_bn", partial(toy, normalised=True), *_CIFAR)
SmallCnn = Architecture("small_cnn", small_cnn, *_CIFAR)
ResNet18 = Architecture("resnet18", partial(resnet, block=basic_block, depths=(2, 2, 2, 2)), *_IMAGENET)
ResNet34 = Architecture("resnet34", partial(resnet, block=basic_block, depths=(3, 4, 6, 3)), *_IMAGENET)
ResNet50 = Architecture("resnet50", partial(resnet, block=bottleneck, depths=(3, 4, 6, 3)), *_IMAGENET)
CifarResNet8 = Architecture("cifar_resnet8", partial(cifar_resnet, depth=1), *_CIFAR)
CifarResNet20 = Architecture("cifar_resnet20", partial(cifar_resnet, depth=3), *_CIFAR)
CifarResNet32 = Architecture("cifar_resnet32", partial(cifar_resnet, depth=5), *_CIFAR)
CifarResNet44 = Architecture("cifar_resnet44", partial(cifar_resnet, depth=7), *_CIFAR)
CifarResNet56 = Architecture("cifar_resnet56", partial(cifar_resnet, depth=9), *_CIFAR)

ARCHITECTURES = {value.name: value for value in list(globals().values()) if isinstance(value, Architecture)}


class ModelFactory:
    configure_model = staticmethod(configure_model)

    @staticmethod
    def create_model(
        model_name: str,
        input_shape: Sequence[int] | None = None,
        classes: int | None = None,
        weights: str | os.PathLike[str] | None = None,
        *,
        norm_layer: Mapping[str, Any] | NormLayer | None = None,
        preprocessing: Callable[[keras.KerasTensor], keras.KerasTensor] | None = None,
    ) -> keras.Model:
        """Build a model that maps images to class probabilities.

        Args:
            model_name: toy_model, toy_model_bn, small_cnn, resnet18/34/50 or cifar_resnet8/20/32/44/56.
            input_shape: (height, width, channels). The default is ImageNet's for the resnets, else CIFAR's.
            classes: The default is 1,000 for the resnets, else 10.
            weights: A Keras weights file to load. None leaves the initializers' random weights.
            norm_layer: `{"name": "custom_batch_norm" | "batch_norm", "momentum": m}`, or "group_norm" with
                "num_groups" or "channels_per_group".
            preprocessing: A layer, or a function of layers, to put in front of the network.

        Raises:
            NameError: The model is unknown.
        """
        if model_name not in ARCHITECTURES:
            raise NameError(f"there is no model named {model_name!r}; use {join_or(ARCHITECTURES)}")
        build = ARCHITECTURES[model_name]
        return build(input_shape, classes, weights, norm_layer=norm_layer, preprocessing=preprocessing)
