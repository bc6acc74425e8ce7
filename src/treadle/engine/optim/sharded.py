"""Runs a torch optimizer on DTensors in place of its weights, so that its state is sharded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from treadle.engine.distributed import Shards, is_dtensor
from treadle.engine.optim.rules import RULES
from treadle.engine.optim.torch_internals import has_step_hooks
from treadle.errors import UnsupportedError

SHARDABLE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "SGD")
"""torch's optimizers whose sharded steps are tested. Others may keep state elsewhere, or assign to `weight.data`."""


def check_shardable(optimizer: torch.optim.Optimizer) -> None:
    name = type(optimizer).__name__
    if type(optimizer) not in {*RULES, *(getattr(torch.optim, each) for each in SHARDABLE)}:
        raise UnsupportedError(f"{name} cannot be sharded; use shard='none', or torch.optim's {', '.join(SHARDABLE)}")
    if has_step_hooks(optimizer):
        raise UnsupportedError(f"{name} has a step hook, which would not see whole weights; use shard='none'")


@contextmanager
def substituted(
    optimizers: Sequence[torch.optim.Optimizer], parts: Mapping[Tensor, Tensor], shards: Shards
) -> Iterator[None]:
    """In the block, the optimizers hold `parts[weight]` for each weight. Afterwards the state is under the weights."""
    for optimizer in optimizers:
        _replace(optimizer, parts, shards)
    # DTensor runs only Adam's fused kernel.
    unfused = [g for x in optimizers if not isinstance(x, torch.optim.Adam) for g in x.param_groups if g.get("fused")]
    try:
        for group in unfused:
            group["fused"] = False
        yield
    finally:
        for group in unfused:
            group["fused"] = True
        for optimizer in optimizers:
            _replace(optimizer, {part: weight for weight, part in parts.items()}, shards)


def _replace(optimizer: torch.optim.Optimizer, new: Mapping[Tensor, Tensor], shards: Shards) -> None:
    """Also shard any state that is whole, as after loading, or that a formula has left with another placement."""
    for group in optimizer.param_groups:
        for old in (weight for weight in group["params"] if weight in new and weight in optimizer.state):
            state = optimizer.state[new[old]] = optimizer.state.pop(old)
            for key, value in state.items():
                if isinstance(value, Tensor) and (is_dtensor(value) or value.ndim):
                    state[key] = shards.distribute(value)
                elif key == "step" and (group.get("fused") or group.get("capturable")):
                    state[key] = value.to(shards.device)  # Loading put it beside the weight, maybe on the host.
        group["params"][:] = [new.get(weight, weight) for weight in group["params"]]
