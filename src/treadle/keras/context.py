"""What a Keras layer sees of an engine frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.engine.program import Frame, Moments

POOLED = "pools_statistics"
"""Set this attribute on a stock BatchNormalization to make it Graphcore's `custom_batch_norm`."""


@dataclass(frozen=True)
class Context:
    frame: Frame
    names: Mapping[int, str]
    """The frame's name for each Keras variable, by the variable's `id`."""
    dtype: torch.dtype
    training: bool
    logits: bool
    """Whether this call is to leave out its softmax."""

    def value(self, variable: Any) -> Tensor:
        name, frame = self.names[id(variable)], self.frame
        return frame.weights[name] if name in frame.weights else frame.new_state.get(name, frame.state[name])

    def assign(self, variable: Any, value: Tensor) -> None:
        name = self.names[id(variable)]
        if name not in self.frame.state:
            raise NotImplementedError(f"a layer assigns to the trainable weight {name} during a pass")
        self.frame.new_state[name] = value

    def pool(self, layer: Any, moments: Moments) -> bool:
        """Hand a batch norm's moments to the engine, if it is one whose statistics the engine moves."""
        if pooled := getattr(layer, POOLED, False):
            self.frame.moments[self.names[id(layer.moving_mean)]] = moments
        return pooled
