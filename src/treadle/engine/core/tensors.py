"""The containers of tensors that all parts of the engine share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


class MicroBatch(NamedTuple):
    inputs: Any
    target: Any
    samples: int


def copy_into(own: Tensors, values: Tensors) -> None:
    """Copy the values that are new into the model's own tensors."""
    targets, sources = [], []
    for name, value in values.items():
        if value is not (target := own[name]):
            targets.append(target.detach() if target.requires_grad else target)
            sources.append(value.detach() if value.requires_grad else value)
    if targets:
        torch._foreach_copy_(targets, sources)
