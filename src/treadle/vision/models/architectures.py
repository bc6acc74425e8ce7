"""The built-in architectures. Each maps a Keras input tensor to class probabilities, using only stock layers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from keras import KerasTensor, initializers, layers

from treadle.errors import DimensionError


class Norm(Protocol):
    def __call__(self, name: str, **options: Any) -> Callable[[KerasTensor], KerasTensor]: ...


Block = Callable[[KerasTensor, int, int, bool, str, Norm], KerasTensor]


def toy(x: KerasTensor, classes: int, norm: Norm, *, normalised: bool) -> KerasTensor:
    if min(x.shape[1:3]) < 27:
        raise DimensionError(f"the toy models need images of 27x27 or more; found {x.shape[1]}x{x.shape[2]}")
    for index, (filters, size) in enumerate([(4, 3), (8, 1)]):
        x = layers.Conv2D(filters, size, activation="relu", name=f"conv2d_{index}")(x)
        x = layers.MaxPooling2D(5, name=f"max_pooling2d_{index}".removesuffix("_0"))(x)
        if normalised:
            x = norm(f"bn_{index}")(x)
    x = layers.Flatten(name="flatten")(x)
    return layers.Dense(classes, activation="softmax", name="dense")(x)


def small_cnn(x: KerasTensor, classes: int, norm: Norm) -> KerasTensor:
    """A CNN of a few wide convolutions, because a CPU runs those more efficiently than a ResNet's many narrow ones."""
    if min(x.shape[1:3]) < 4:
        raise DimensionError(f"small_cnn needs images of 4x4 or more; found {x.shape[1]}x{x.shape[2]}")
    for stack, widths in enumerate([(32,), (64, 64), (128, 128)], start=1):
        if stack > 1:
            x = layers.MaxPooling2D(2, name=f"pool{stack}")(x)
        for index, width in enumerate(widths, start=1):
            name = f"conv{stack}_{index}"
            x = _relu(norm(f"{name}_bn")(_conv(x, width, 3, 1, f"{name}_conv")), f"{name}_relu")
    x = layers.GlobalAveragePooling2D(name="avg_pool")(x)
    return layers.Dense(classes, activation="softmax", name="predictions")(x)


def resnet(x: KerasTensor, classes: int, norm: Norm, *, block: Block, depths: Sequence[int]) -> KerasTensor:
    x = layers.ZeroPadding2D(3, name="conv1_pad")(x)
    x = layers.Conv2D(64, 7, strides=2, use_bias=False, name="conv1_conv")(x)
    x = _relu(norm("conv1_bn")(x), "conv1_relu")
    x = layers.ZeroPadding2D(1, name="pool1_pad")(x)
    x = layers.MaxPooling2D(3, strides=2, name="pool1_pool")(x)
    x = _stacks(x, block, 64, depths, norm)
    return layers.Dense(classes, activation="softmax", name="predictions")(x)


def cifar_resnet(x: KerasTensor, classes: int, norm: Norm, *, depth: int) -> KerasTensor:
    x = _conv(x, 16, 3, 1, "conv1_conv")
    x = _relu(norm("conv1_bn")(x), "conv1_relu")
    x = _stacks(x, _cifar_block, 16, [depth] * 3, norm)
    return layers.Dense(classes, activation="softmax", name="fc_layer")(x)


def basic_block(
    x: KerasTensor, width: int, stride: int, first: bool, name: str, norm: Norm, *, timm: bool = False
) -> KerasTensor:
    """A two-conv residual block. `timm=True` pads symmetrically and projects only strided shortcuts, as timm does."""
    projected = stride > 1 if timm else first
    shortcut = norm(f"{name}_0_bn")(_conv(x, width, 1, stride, f"{name}_0_conv")) if projected else x
    x = _conv(x, width, 3, stride, f"{name}_1_conv", symmetric=timm)
    x = _relu(norm(f"{name}_1_bn")(x), f"{name}_1_relu")
    x = _conv(x, width, 3, 1, f"{name}_2_conv")
    x = norm(f"{name}_2_bn")(x)
    return _relu(layers.Add(name=f"{name}_add")([shortcut, x]), f"{name}_out")


def bottleneck(
    x: KerasTensor, width: int, stride: int, first: bool, name: str, norm: Norm, *, timm: bool = False
) -> KerasTensor:
    shortcut = norm(f"{name}_0_bn")(_conv(x, 4 * width, 1, stride, f"{name}_0_conv")) if first else x
    x = _conv(x, width, 1, 1, f"{name}_1_conv")
    x = _relu(norm(f"{name}_1_bn")(x), f"{name}_1_relu")
    x = _conv(x, width, 3, stride, f"{name}_2_conv", symmetric=timm)
    x = _relu(norm(f"{name}_2_bn")(x), f"{name}_2_relu")
    x = _conv(x, 4 * width, 1, 1, f"{name}_3_conv")
    x = norm(f"{name}_3_bn", gamma_initializer="ones" if first else "zeros")(x)
    return _relu(layers.Add(name=f"{name}_add")([shortcut, x]), f"{name}_out")


def _cifar_block(x: KerasTensor, width: int, stride: int, first: bool, name: str, norm: Norm) -> KerasTensor:
    shortcut = x
    if stride > 1:
        # The shortcut takes every second pixel and appends zero channels. ZeroPadding2D appends them, because a Lambda
        # would not load in Keras's safe mode. Passing "channels_first" makes it pad the last axis.
        shortcut = layers.MaxPooling2D(1, strides=stride, name=f"{name}_shortcut_pool")(x)
        padding = ((0, 0), (0, width - x.shape[-1]))
        shortcut = layers.ZeroPadding2D(padding, "channels_first", name=f"{name}_shortcut")(shortcut)
    x = _conv(x, width, 3, stride, f"{name}_layer1_conv_ds" if stride > 1 else f"{name}_layer1_conv")
    x = _relu(norm(f"{name}_layer1_bn")(x), f"{name}_layer1_relu")
    x = _conv(x, width, 3, 1, f"{name}_layer2_conv")
    x = norm(f"{name}_layer2_bn")(x)
    return _relu(layers.Add(name=f"{name}_add")([shortcut, x]), f"{name}_post_addition_relu")


def _stacks(x: KerasTensor, block: Block, width: int, depths: Sequence[int], norm: Norm) -> KerasTensor:
    for stack, depth in enumerate(depths):
        for index in range(depth):
            stride = 2 if stack > 0 and index == 0 else 1
            x = block(x, width << stack, stride, index == 0, f"conv{stack + 2}_block{index + 1}", norm)
    return layers.GlobalAveragePooling2D(name="avg_pool")(x)


def _conv(x: KerasTensor, filters: int, size: int, stride: int, name: str, *, symmetric: bool = False) -> KerasTensor:
    initializer, padding = initializers.VarianceScaling(1.0, "fan_in", "truncated_normal"), "same"
    if symmetric and stride > 1:
        x, padding = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x), "valid"
    return layers.Conv2D(filters, size, stride, padding, use_bias=False, kernel_initializer=initializer, name=name)(x)


def _relu(x: KerasTensor, name: str) -> KerasTensor:
    return layers.Activation("relu", name=name)(x)
