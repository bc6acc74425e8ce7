"""Image classifiers as Keras models, with the architectures and layer names of Graphcore's CNN application."""

from treadle.vision.models.factory import (
    CifarResNet8,
    CifarResNet20,
    CifarResNet32,
    CifarResNet44,
    CifarResNet56,
    ModelFactory,
    ResNet18,
    ResNet34,
    ResNet50,
    ToyModel,
    ToyModelBn,
)

__all__ = [
    "CifarResNet8",
    "CifarResNet20",
    "CifarResNet32",
    "CifarResNet44",
    "CifarResNet56",
    "ModelFactory",
    "ResNet18",
    "ResNet34",
    "ResNet50",
    "ToyModel",
    "ToyModelBn",
]
