"""Optimizer formulas in a form that can be traced, so that an update compiles to fused loops.

A rule works on the torch optimizer's own state, under torch's own keys. So a run can move between
`optimizer.step()` and the rule at any update, and `optimizer.state_dict()` is always current.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Group = dict[str, Any]
_COUNTS = WeakIdKeyDictionary()


class Operands(NamedTuple):
    """What a rule needs to move one weight."""

    slots: list[Tensor]
    scalars: list[float]
    """These reach the graph as a tensor, so that a schedule never causes a recompilation."""
    switches: list[bool]
    """These are compiled in."""
    steady: bool = False
    """Whether the next step has the same operands, unless the group changes, and needs no `prepare`."""


class Rule(NamedTuple):
    prepare: Callable[[Group, Tensor, dict[str, Any]], Operands]
    """Takes (parameter group, weight, the weight's state) on the host. Creates slots and counts the step."""
    apply: Callable[..., None]
    """Takes (weight, gradient, slots, scalars, *switches), and changes the weight and slots in place."""


def slot(state: dict[str, Any], name: str, weight: Tensor) -> Tensor:
    if state.get(name) is None:
        state[name] = torch.zeros_like(weight)
    return state[name]


def _prepare_sgd(group: Group, weight: Tensor, state: dict[str, Any]) -> Operands:
    # torch does not dampen the first step.
    first = state.get("momentum_buffer") is None
    dampening = 0 if first else group["dampening"]
    return Operands(
        [slot(state, "momentum_buffer", weight)] if group["momentum"] else [],
        [group["lr"], group["weight_decay"], group["momentum"], 1 - dampening],
        [group["maximize"], group["nesterov"]],
        steady=not (first and group["momentum"]),
    )


def _apply_sgd(
    weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Tensor, maximize: bool, nesterov: bool
) -> None:
    rate, decay, momentum, undamped = scalars.unbind()
    direction = (-gradient if maximize else gradient) + decay * weight
    for velocity in slots:
        velocity.copy_(momentum * velocity + undamped * direction)
        direction = direction + momentum * velocity if nesterov else velocity
    weight.sub_(rate * direction)


def _count_step(counter: Tensor) -> float:
    """Add one and return the count. A counter on a GPU is read only when something else has changed it."""
    if counter.is_cpu:
        return float(counter.add_(1))
    version, count = _COUNTS.get(counter, (None, 0.0))
    count = 1 + (count if version == counter._version else float(counter))
    _COUNTS[counter] = counter.add_(1)._version, count
    return count


def _prepare_adam(group: Group, weight: Tensor, state: dict[str, Any]) -> Operands:
    if "step" not in state:
        state["step"] = torch.zeros((), device=weight.device if group["fused"] or group["capturable"] else None)
    step = _count_step(state["step"])
    rate, decay, beta1, beta2 = map(float, (group["lr"], group["weight_decay"], *group["betas"]))
    shrink, l2 = (1 - rate * decay, 0.0) if group["decoupled_weight_decay"] else (1.0, decay)
    names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
    return Operands(
        [slot(state, name, weight) for name in names],
        [rate / (1 - beta1**step), math.sqrt(1 - beta2**step), 1 - beta1, 1 - beta2, group["eps"], shrink, l2],
        [group["maximize"]],
    )


def _apply_adam(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Tensor, maximize: bool) -> None:
    rate, correction, gain1, gain2, epsilon, shrink, l2 = scalars
    mean, square, *peaks = slots
    gradient = (-gradient if maximize else gradient) + l2 * weight
    mean.add_(gain1 * (gradient - mean))
    square.add_(gain2 * (gradient * gradient - square))
    for peak in peaks:
        square = peak.copy_(torch.maximum(peak, square))
    weight.copy_(weight * shrink - rate * mean / (square.sqrt() / correction + epsilon))


# By exact class: a subclass may step differently.
RULES: dict[type[torch.optim.Optimizer], Rule] = {
    torch.optim.SGD: Rule(_prepare_sgd, _apply_sgd),
    torch.optim.Adam: Rule(_prepare_adam, _apply_adam),
    torch.optim.AdamW: Rule(_prepare_adam, _apply_adam),
}
