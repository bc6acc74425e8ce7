"""Loads the weights of a timm or torchvision ResNet into the matching Keras ResNet."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import torch

from treadle.errors import InputError
from treadle.vision.models.architectures import basic_block, bottleneck, resnet
from treadle.vision.models.factory import make_norm
from treadle.vision.networks.pretrained.weights import Pretrained
from treadle.vision.options.values import NormLayer

_EPSILON = 1e-5
_TORCH_NAMES = {"kernel": "weight", "gamma": "weight", "beta": "bias", "bias": "bias"}
_TORCH_NAMES |= {"moving_mean": "running_mean", "moving_variance": "running_var"}


def name_of(weights: Pretrained) -> str:
    """Return a name such as resnet18."""
    depths, layers = _structure(weights)
    return f"resnet{2 + layers * sum(depths)}"


def build(
    weights: Pretrained, images: keras.KerasTensor, preprocess: Callable[[Any], Any], norm: NormLayer
) -> keras.Model:
    """Return the whole network, with the head that the weights have. If they have none, it ends at the pooling."""
    depths, layers = _structure(weights)
    block = partial(bottleneck if layers == 3 else basic_block, timm=True)
    unused = {key: tensor for key, tensor in weights.tensors.items() if not key.endswith("num_batches_tracked")}
    classes = len(unused.get("fc.weight", [0]))
    output = resnet(preprocess(images), classes, partial(make_norm, norm, epsilon=_EPSILON), block=block, depths=depths)
    model = keras.Model(images, output, name=name_of(weights))
    if "fc.weight" not in unused:
        model = keras.Model(images, model.get_layer("avg_pool").output, name=model.name)
    for layer in model.layers:
        for variable in layer.weights:
            key = f"{_torch_name(layer.name)}.{_TORCH_NAMES[variable.name]}"
            if key not in unused:
                raise _mismatch_error(weights, f"it has no {key}")
            tensor = unused.pop(key)
            tensor = tensor.permute(*range(2, tensor.ndim), 1, 0) if tensor.ndim > 1 else tensor
            if tensor.shape != variable.shape:
                raise _mismatch_error(weights, f"{key} has shape {tuple(weights.tensors[key].shape)}")
            with torch.no_grad():
                variable.value.copy_(tensor)
    if unused:
        raise _mismatch_error(weights, f"it also has {min(unused)}")
    return model


def _structure(weights: Pretrained) -> tuple[list[int], int]:
    """Return the number of blocks in each stack, and of convolutions in a block."""
    # Check the name, because variants such as anti-aliased ResNets have the same tensors but compute something else.
    if not re.fullmatch(r"resnet\d+", architecture := str(weights.config.get("architecture", "resnet0"))):
        raise _mismatch_error(weights, f"it is a {architecture}")
    keys = weights.tensors
    depths = [sum(bool(re.fullmatch(rf"layer{n}\.\d+\.conv1\.weight", key)) for key in keys) for n in range(1, 5)]
    if not all(depths):
        raise _mismatch_error(weights, f"it has no layer{depths.index(0) + 1}.0.conv1.weight")
    return depths, 3 if "layer1.0.conv3.weight" in keys else 2


def _torch_name(layer: str) -> str:
    if (match := re.fullmatch(r"conv(\d)_block(\d+)_(\d)_(conv|bn)", layer)) is None:
        return {"conv1_conv": "conv1", "conv1_bn": "bn1", "predictions": "fc"}[layer]
    stack, block, index, kind = match.groups()
    part = f"downsample.{int(kind == 'bn')}" if index == "0" else f"{kind}{index}"
    return f"layer{int(stack) - 1}.{int(block) - 1}.{part}"


def _mismatch_error(weights: Pretrained, cause: str) -> InputError:
    return InputError(
        f"{weights.name} is not a plain ResNet of timm or torchvision: {cause}; "
        "put its config.json beside it, or name the function that builds it by --model-name module:function"
    )
