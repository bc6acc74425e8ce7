"""Tiny smooth networks for `--model-name module:function`. Their heads are replaced to suit the data."""

from torch import nn


def network(width=4):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 7)
    )
