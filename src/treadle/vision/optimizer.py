"""The optimizer that `--optimizer sgd` names."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from treadle.engine.rules import RULES, Group, Operands, Rule, slot


class SGDW(torch.optim.Optimizer):
    """SGD as Graphcore's CNN application has it: g += l2*w; w -= lr*decay*w; v = momentum*v - lr*g; w += v.

    Unlike in `torch.optim.SGD`, the rate is inside the velocity, and the weight decay is outside it.
    """

    def __init__(self, weights: Iterable[Tensor], *, lr: float, momentum: float, decay: float, l2: float) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "decay": decay, "l2": l2})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    slots, scalars, _ = _prepare(group, weight, self.state[weight])
                    _apply(weight, weight.grad, slots, scalars)


def _prepare(group: Group, weight: Tensor, state: dict[str, Any]) -> Operands:
    scalars = [group["lr"], group["momentum"], 1 - group["lr"] * group["decay"], group["l2"]]
    return Operands([slot(state, "velocity", weight)], scalars, [])


def _apply(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Iterable[Tensor | float]) -> None:
    rate, momentum, shrink, l2 = scalars
    velocity = slots[0].mul_(momentum).sub_(rate * (gradient + l2 * weight))
    weight.mul_(shrink).add_(velocity)


RULES[SGDW] = Rule(_prepare, _apply)
