"""Models with three outputs, for `--model-name module:function`, that end as users' models do."""

import keras
from torch import nn


def _torch(ending):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 16), nn.Linear(16, 3), ending)


def torch_sigmoid():
    return _torch(nn.Sigmoid())


def torch_relu():
    return _torch(nn.ReLU())


def keras_sigmoid():
    layers = keras.layers
    body = [layers.GlobalAveragePooling2D(), layers.Dense(16)]
    return keras.Sequential([keras.Input((28, 28, 3)), *body, layers.Dense(3, "sigmoid")])


class Subclassed(keras.Model):
    def __init__(self, num_classes=3, activation=None, **options):
        super().__init__(**options)
        self.hidden, self.dense = keras.layers.Dense(16), keras.layers.Dense(num_classes, activation)

    def get_config(self):
        return {}

    def call(self, x):
        return self.dense(self.hidden(keras.ops.mean(x, (1, 2))))
