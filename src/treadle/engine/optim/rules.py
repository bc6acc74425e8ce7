"""Rules: the steps of torch optimizers in a form that can be traced, so that an update compiles to fused loops.

A rule works on the torch optimizer's own state, under torch's own keys. So a run can switch between
`optimizer.step()` and the rule at any update, and `optimizer.state_dict()` is always current.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.optim.functional import Scalar, add_l2, decay_weight_, momentum, rms_normalize
from treadle.engine.optim.torch_internals import increment_step

ParamGroup = dict[str, Any]


class Operands(NamedTuple):
    """The arguments of `Rule.apply` for one weight."""

    slots: list[Tensor]
    scalars: list[float]
    """Hyperparameters. They reach the graph as a tensor, so that a schedule never causes a recompilation."""
    flags: list[bool]
    """Options that are compiled into the graph."""
    reusable: bool = False
    """Whether the next step can skip `prepare` and reuse these operands, if the parameter group is unchanged."""


class Rule(NamedTuple):
    prepare: Callable[[ParamGroup, Tensor, dict[str, Any]], Operands]
    """Runs eagerly with (parameter group, weight, its state). Creates the state tensors (slots) and counts the step."""
    apply: Callable[..., None]
    """Is traced with (weight, gradient, slots, scalars, *flags), and updates the weight and the slots in place."""


def slot(state: dict[str, Any], name: str, weight: Tensor) -> Tensor:
    if state.get(name) is None:
        state[name] = torch.zeros_like(weight)
    return state[name]


def _prepare_sgd(group: ParamGroup, weight: Tensor, state: dict[str, Any]) -> Operands:
    first = state.get("momentum_buffer") is None
    dampening = 0 if first else group["dampening"]  # torch does not dampen the first step.
    return Operands(
        [slot(state, "momentum_buffer", weight)] if group["momentum"] else [],
        [group["lr"], group["weight_decay"], group["momentum"], 1 - dampening],
        [group["maximize"], group["nesterov"]],
        reusable=not (first and group["momentum"]),
    )


def _apply_sgd(
    weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Tensor, maximize: bool, nesterov: bool
) -> None:
    lr, l2, beta, gain = scalars.unbind()
    update = add_l2(-gradient if maximize else gradient, weight, l2)
    for velocity in slots:
        velocity.copy_(momentum(velocity, gain * update, beta))
        update = momentum(velocity, update, beta) if nesterov else velocity
    weight.sub_(lr * update)


def _prepare_adam(group: ParamGroup, weight: Tensor, state: dict[str, Any]) -> Operands:
    if "step" not in state:
        state["step"] = torch.zeros((), device=weight.device if group["fused"] or group["capturable"] else None)
    lr, decay, beta1, beta2 = map(float, (group["lr"], group["weight_decay"], *group["betas"]))
    decay_factor, l2 = (1 - lr * decay, 0.0) if group["decoupled_weight_decay"] else (1.0, decay)
    slots = [slot(state, "exp_avg", weight), slot(state, "exp_avg_sq", weight)]
    if group["amsgrad"]:
        slots.append(slot(state, "max_exp_avg_sq", weight))
    scalars = adam_scalars(increment_step(state["step"]), lr, beta1, beta2)
    return Operands(slots, [*scalars, group["eps"], decay_factor, l2], [group["maximize"]])


def adam_scalars(step: float, lr: float, beta1: float, beta2: float) -> tuple[float, ...]:
    """Return the first four scalars of `apply_adam`. 1 - beta is taken here in float64, as float32 loses digits."""
    return lr / (1 - beta1**step), 1 - beta2**step, 1 - beta1, 1 - beta2


def apply_adam(
    weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Iterable[Scalar], maximize: bool = False
) -> None:
    step_size, bias_correction2, gain1, gain2, eps, decay_factor, l2 = scalars
    mean, mean_square, *amsgrad_slots = slots
    gradient = add_l2(-gradient if maximize else gradient, weight, l2)
    mean.copy_(momentum(mean, gradient, 1 - gain1, gain1))
    mean_square.copy_(momentum(mean_square, gradient.square(), 1 - gain2, gain2))
    for maximum in amsgrad_slots:
        mean_square = maximum.copy_(torch.maximum(maximum, mean_square))
    decay_weight_(weight, decay_factor).sub_(rms_normalize(step_size * mean, mean_square / bias_correction2, eps))


# Looked up by exact class, since a subclass may step differently.
RULES: dict[type[torch.optim.Optimizer], Rule] = {
    torch.optim.SGD: Rule(_prepare_sgd, _apply_sgd),
    torch.optim.Adam: Rule(_prepare_adam, apply_adam),
    torch.optim.AdamW: Rule(_prepare_adam, apply_adam),
}


class RuleOptimizer(torch.optim.Optimizer):
    """An optimizer that is defined by the static methods `prepare` and `apply` of a `Rule`, so it can be compiled."""

    def __init_subclass__(cls) -> None:
        RULES[cls] = Rule(cls.prepare, cls.apply)  # type: ignore[attr-defined]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        rule = RULES[type(self)]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    slots, scalars, flags, _ = rule.prepare(group, weight, self.state[weight])
                    rule.apply(weight, weight.grad, slots, scalars, *flags)
