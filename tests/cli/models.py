"""Models for `--model-name module:function`, and a plain PyTorch forward pass over timm's ResNet weights."""

import keras
import torch
import torch.nn.functional as F
from torch import nn


def small_torch(width=4):
    """Its head is for seven classes."""
    return nn.Sequential(
        nn.Conv2d(3, width, 3, 2),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        Flat(),
        nn.Linear(4 * width, 7),
    )


class Flat(nn.Module):
    def forward(self, x):
        return x.reshape(x.size(0), -1)


def small_keras(classes=7, input_shape=(28, 28, 3)):
    layers = keras.layers
    middle = [layers.Conv2D(4, 3, 2), layers.BatchNormalization(), layers.ReLU(), layers.Flatten(), layers.Dropout(0.1)]
    return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(classes), layers.Softmax()])


class Subclassed(keras.Model):
    def __init__(self, classes, **options):
        super().__init__(**options)
        self.conv, self.dense = keras.layers.Conv2D(4, 3), keras.layers.Dense(classes, "softmax")

    def get_config(self):
        return {"classes": self.dense.units}

    def call(self, x):
        return self.dense(keras.ops.mean(self.conv(x), (1, 2)))


def resnet_logits(weights, x):
    def normed(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return F.batch_norm(
            x, *(weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        )

    x = F.max_pool2d(normed(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride, shortcut = 2 if block[5] != "1" and block[7] == "0" else 1, x
        if f"{block}.downsample.0.weight" in weights:
            shortcut = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        for n, step in enumerate((1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1), start=1):
            x = normed(x.relu(), f"{block}.conv{n}", f"{block}.bn{n}", step)
        x = (x + shortcut).relu()
    return torch.addmm(weights["fc.bias"], x.mean((2, 3)), weights["fc.weight"].T)
