"""Lowerings: implementations of common Keras layers that call torch's kernels directly.

Tensors keep Keras's shapes. Permuting a channels-last image to NCHW copies nothing, and gives torch's
`channels_last` memory format, for which its kernels are fastest.

A lowering takes (layer, inputs, context). It is registered for an exact class, since a subclass may do more,
with a predicate for the layer options that it supports. Any other layer runs through Keras's `call`.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import torch
import torch.nn.functional as F
from keras import activations, layers
from torch import Tensor

from treadle.engine.core import constant
from treadle.engine.distributed import batch_norm_with_moments
from treadle.keras.context import POOLED, UNBIASED, Context


class Lowering(NamedTuple):
    run: Callable[[Any, Any, Context], Tensor]
    supports: Callable[[Any], bool]


LOWERINGS: dict[type, Lowering] = {}


def find_lowering(layer: Any) -> Callable[[Any, Any, Context], Tensor] | None:
    lowering = LOWERINGS.get(type(layer))
    if lowering is None or layer.activity_regularizer is not None or layer.quantization_mode is not None:
        return None
    return lowering.run if not getattr(layer, "lora_enabled", False) and lowering.supports(layer) else None


def _has_common_options(layer: Any) -> bool:
    """Whether the layer is channels-last, and its activation is not itself a layer, which could have weights."""
    channels_last = getattr(layer, "data_format", "channels_last") == "channels_last"
    return channels_last and not isinstance(getattr(layer, "activation", None), keras.Layer)


def _lowers(*classes: type, supports: Callable[[Any], bool] = _has_common_options) -> Callable[[Any], Any]:
    def register(run: Any) -> Any:
        LOWERINGS.update(dict.fromkeys(classes, Lowering(run, supports)))
        return run

    return register


_ACTIVATIONS: dict[object, Callable[[Tensor], Tensor]] = {
    activations.linear: lambda x: x,
    activations.relu: F.relu,
    activations.relu6: F.relu6,
    activations.gelu: F.gelu,
    activations.silu: F.silu,
    activations.sigmoid: torch.sigmoid,
    activations.tanh: torch.tanh,
}


def ends_in_softmax(layer: Any) -> bool:
    """Whether the layer is lowered and ends in a softmax, which `Context.logits` can then skip."""
    if type(layer) is layers.Softmax:
        return layer.axis == -1 and find_lowering(layer) is not None
    return getattr(layer, "activation", None) is activations.softmax and find_lowering(layer) is not None


def _softmax(x: Tensor, context: Context) -> Tensor:
    return x if context.logits else torch.softmax(x, -1, dtype=context.dtype)


@_lowers(layers.Activation)
def _activate(layer: Any, x: Tensor, context: Context) -> Tensor:
    if layer.activation is activations.softmax:
        return _softmax(x, context)
    return _ACTIVATIONS.get(layer.activation, layer.activation)(x)


def bessel_correction(count: int | Tensor) -> float | Tensor:
    return count / ((count - 1).clamp(min=1) if isinstance(count, Tensor) else max(count - 1, 1))


def _same_padding(x: Tensor, window: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Return TensorFlow's SAME padding of the height and width. If the total is odd, the end gets more."""
    totals = [
        max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        for size, extent, stride in zip(x.shape[1:3], window, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def _pad(x: Tensor, padding: Sequence[Sequence[int]], value: float = 0) -> Tensor:
    return F.pad(x, (0, 0, *padding[1], *padding[0]), value=value)


def _convolve(layer: Any, x: Tensor, kernel: Tensor, groups: int, context: Context) -> Tensor:
    padding = [0, 0]
    if layer.padding == "same":
        window = [(size - 1) * rate + 1 for size, rate in zip(layer.kernel_size, layer.dilation_rate, strict=True)]
        sides = _same_padding(x, window, layer.strides)
        if all(before == after for before, after in sides):
            padding = [before for before, _ in sides]
        else:
            x = _pad(x, sides)
    bias = context.read(layer.bias) if layer.use_bias else None
    x, kernel = x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1)
    x = F.conv2d(x, kernel, bias, layer.strides, padding, layer.dilation_rate, groups)
    return _activate(layer, x.permute(0, 2, 3, 1), context)


@_lowers(layers.Conv2D)
def _conv(layer: Any, x: Tensor, context: Context) -> Tensor:
    return _convolve(layer, x, context.read(layer.kernel), layer.groups, context)


@_lowers(layers.DepthwiseConv2D)
def _depthwise_conv(layer: Any, x: Tensor, context: Context) -> Tensor:
    kernel = context.read(layer.kernel).flatten(2).unsqueeze(2)
    return _convolve(layer, x, kernel, x.shape[-1], context)


@_lowers(layers.Dense)
def _dense(layer: Any, x: Tensor, context: Context) -> Tensor:
    bias = context.read(layer.bias) if layer.use_bias else None
    return _activate(layer, F.linear(x, context.read(layer.kernel).T, bias), context)


@_lowers(layers.BatchNormalization, supports=lambda layer: not getattr(layer, "renorm", False))
def _batch_norm(layer: Any, x: Tensor, context: Context) -> Tensor:
    mean, variance = context.read(layer.moving_mean), context.read(layer.moving_variance)
    gamma = context.read(layer.gamma).to(mean.dtype) if layer.scale else torch.ones_like(mean)
    beta = context.read(layer.beta).to(mean.dtype) if layer.center else torch.zeros_like(mean)
    x = x.movedim(layer.axis, 1)
    if not (context.training and layer.trainable):
        return F.batch_norm(x, mean, variance, gamma, beta, eps=layer.epsilon).movedim(1, layer.axis)
    x, moments = batch_norm_with_moments(x, gamma, beta, layer.epsilon)
    if getattr(layer, POOLED, False):  # The engine updates these moving statistics, once per weight update.
        context.frame.moments[context.names[id(layer.moving_mean)]] = moments
    else:
        if getattr(layer, UNBIASED, False):
            moments = moments._replace(variance=moments.variance * bessel_correction(moments.values))
        context.assign(layer.moving_mean, mean.lerp(moments.mean, 1 - layer.momentum))
        context.assign(layer.moving_variance, variance.lerp(moments.variance, 1 - layer.momentum))
    return x.movedim(1, layer.axis)


@_lowers(layers.LayerNormalization, supports=lambda layer: not layer.rms_scaling)
def _layer_norm(layer: Any, x: Tensor, context: Context) -> Tensor:
    gamma = context.read(layer.gamma) if layer.scale else None
    beta = context.read(layer.beta) if layer.center else None
    axes, last = tuple(layer.axis), tuple(range(-len(layer.axis), 0))
    upcast = x.movedim(axes, last).to(getattr(torch, layer.variable_dtype))
    return F.layer_norm(upcast, upcast.shape[last[0] :], gamma, beta, layer.epsilon).movedim(last, axes).to(x.dtype)


@_lowers(layers.MaxPooling2D)
def _max_pool(layer: Any, x: Tensor, context: Context) -> Tensor:
    if tuple(layer.pool_size) == (1, 1):
        return x[:, :: layer.strides[0], :: layer.strides[1]]
    if layer.padding == "same":
        x = _pad(x, _same_padding(x, layer.pool_size, layer.strides), -math.inf)
    return F.max_pool2d(x.permute(0, 3, 1, 2), layer.pool_size, layer.strides).permute(0, 2, 3, 1)


@_lowers(layers.AveragePooling2D, supports=lambda layer: _has_common_options(layer) and layer.padding == "valid")
def _average_pool(layer: Any, x: Tensor, context: Context) -> Tensor:
    return F.avg_pool2d(x.permute(0, 3, 1, 2), layer.pool_size, layer.strides).permute(0, 2, 3, 1)


@_lowers(layers.GlobalAveragePooling2D)
def _global_average_pool(layer: Any, x: Tensor, context: Context) -> Tensor:
    return x.mean((1, 2), keepdim=layer.keepdims)


@_lowers(layers.Rescaling, supports=lambda layer: keras.config.image_data_format() == "channels_last")
def _rescaling(layer: Any, x: Tensor, context: Context) -> Tensor:
    return x * constant(layer.scale, x, context.dtype) + constant(layer.offset, x, context.dtype)


@_lowers(layers.ZeroPadding2D, supports=lambda layer: True)
def _zero_padding(layer: Any, x: Tensor, context: Context) -> Tensor:
    if layer.data_format == "channels_first":
        return F.pad(x, (*layer.padding[1], *layer.padding[0]))
    return _pad(x, layer.padding)


@_lowers(layers.Flatten)
def _flatten(layer: Any, x: Tensor, context: Context) -> Tensor:
    return x.reshape(x.shape[0], -1)


@_lowers(layers.Softmax, supports=lambda layer: layer.axis == -1)
def _softmax_layer(layer: Any, x: Tensor, context: Context) -> Tensor:
    return _softmax(x, context)


@_lowers(layers.ReLU, supports=lambda layer: not (layer.negative_slope or layer.threshold))
def _relu(layer: Any, x: Tensor, context: Context) -> Tensor:
    return (
        F.relu(x)
        if layer.max_value is None
        else F.relu6(x)
        if layer.max_value == 6
        else F.relu(x).clamp(max=layer.max_value)
    )


# Keras broadcasts inputs of different ranks differently from torch, so that case is left to Keras.
@_lowers(layers.Add, supports=lambda layer: not layer._reshape_required)
def _add(layer: Any, terms: Sequence[Tensor], context: Context) -> Tensor:
    return functools.reduce(operator.add, terms)


@_lowers(layers.Concatenate)
def _concatenate(layer: Any, parts: Sequence[Tensor], context: Context) -> Tensor:
    return torch.cat(list(parts), layer.axis)


def _apply_dropout(layer: Any, x: Tensor, mask_shape: Sequence[int], context: Context) -> Tensor:
    return x * F.dropout(x.new_ones(tuple(mask_shape)), layer.rate) if context.training and layer.rate else x


@_lowers(layers.Dropout)
def _dropout(layer: Any, x: Tensor, context: Context) -> Tensor:
    mask_shape = [size or x.shape[axis] for axis, size in enumerate(layer.noise_shape or x.shape)]
    return _apply_dropout(layer, x, mask_shape, context)


@_lowers(layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D)
def _spatial_dropout(layer: Any, x: Tensor, context: Context) -> Tensor:
    return _apply_dropout(layer, x, [x.shape[0], *[1] * (x.ndim - 2), x.shape[-1]], context)
