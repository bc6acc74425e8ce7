"""The optimizers that `--optimizer` names. Each first adds `l2 * w` to the gradient of every weight.

Each is a rule of the engine, so its step compiles into one graph.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.engine.optim import RULES, Group, Operands, Rule, slot
from treadle.errors import InputError
from treadle.vision.job import Job

Scalars = Iterable[Tensor | float]


class _Ruled(torch.optim.Optimizer):
    def __init_subclass__(cls) -> None:
        RULES[cls] = Rule(cls.prepare, cls.apply)  # type: ignore[attr-defined]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        rule = RULES[type(self)]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    slots, scalars, switches, _ = rule.prepare(group, weight, self.state[weight])
                    rule.apply(weight, weight.grad, slots, scalars, *switches)


class SGDW(_Ruled):
    """w -= lr*decay*w; v = momentum*v - lr*g; w += v.

    Unlike in `torch.optim.SGD`, the rate is inside the velocity, and the weight decay is outside it.
    """

    @staticmethod
    def prepare(group: Group, weight: Tensor, state: dict[str, Any]) -> Operands:
        scalars = [group["lr"], group.get("momentum", 0), 1 - group["lr"] * group["decay"], group["l2"]]
        return Operands([slot(state, "velocity", weight)], scalars, [])

    @staticmethod
    def apply(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Scalars) -> None:
        rate, momentum, shrink, l2 = scalars
        velocity = slots[0].mul_(momentum).sub_(rate * (gradient + l2 * weight))
        weight.mul_(shrink).add_(velocity)


class LARS(_Ruled):
    """q = eeta*|w| / (|g| + decay*|w| + epsilon), or 1 if a norm is 0; v = momentum*v + lr*q*(g + decay*w); w -= v.

    Biases and the weights of norms have q = 1 and no decay.
    """

    @staticmethod
    def prepare(group: Group, weight: Tensor, state: dict[str, Any]) -> Operands:
        decay, epsilon = group.get("weight_decay", group["decay"]), group.get("epsilon") or 1e-7
        scalars: list[Any] = [
            group["lr"],
            group.get("momentum", 0),
            decay,
            group["l2"],
            group.get("eeta", 0.001),
            epsilon,
        ]
        return Operands([slot(state, "velocity", weight)], scalars, [weight.ndim > 1])

    @staticmethod
    def apply(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Scalars, adapted: bool) -> None:
        rate, momentum, decay, l2, eeta, epsilon = scalars
        gradient = gradient + l2 * weight
        if adapted:
            size, pull = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(gradient)
            trust = eeta * size / (pull + decay * size + epsilon)
            gradient = trust.where((size > 0) & (pull > 0), 1) * (gradient + decay * weight)
        weight.sub_(slots[0].mul_(momentum).add_(rate * gradient))


class RMSprop(_Ruled):
    """w -= lr*decay*w; s = rho*s + (1 - rho)*g²; v = momentum*v + lr*g / sqrt(s + epsilon); w -= v.

    As in Keras 2, epsilon stands outside the root when there is no momentum.
    """

    @staticmethod
    def prepare(group: Group, weight: Tensor, state: dict[str, Any]) -> Operands:
        momentum, epsilon, shrink = (
            group.get("momentum", 0),
            group.get("epsilon") or 1e-7,
            1 - group["lr"] * group["decay"],
        )
        scalars = [group["lr"], momentum, shrink, group["l2"], group.get("gain", 0.1), epsilon]
        return Operands([slot(state, name, weight) for name in ("square", "velocity")], scalars, [momentum > 0])

    @staticmethod
    def apply(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Scalars, inside: bool) -> None:
        rate, momentum, shrink, l2, gain, epsilon = scalars
        gradient = gradient + l2 * weight
        square = slots[0].add_(gain * (gradient * gradient - slots[0]))
        root = (square + epsilon).sqrt() if inside else square.sqrt() + epsilon
        weight.mul_(shrink).sub_(slots[1].mul_(momentum).add_(rate * gradient / root))


class AdamW(_Ruled):
    """`torch.optim.AdamW`, with no decay on biases and the weights of norms."""

    @staticmethod
    def prepare(group: Group, weight: Tensor, state: dict[str, Any]) -> Operands:
        step = state["step"] = state.get("step", 0) + 1
        rate, beta1, beta2 = group["lr"], group.get("beta_1", 0.9), group.get("beta_2", 0.999)
        shrink, epsilon = 1 - rate * group["decay"] * (weight.ndim > 1), group.get("epsilon") or 1e-8
        scalars = [
            rate / (1 - beta1**step),
            math.sqrt(1 - beta2**step),
            1 - beta1,
            1 - beta2,
            epsilon,
            shrink,
            group["l2"],
        ]
        return Operands([slot(state, name, weight) for name in ("mean", "square")], scalars, [])

    @staticmethod
    def apply(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Scalars) -> None:
        RULES[torch.optim.AdamW].apply(weight, gradient, slots, scalars, False)


_BY_NAME = {"sgd": SGDW, "lars": LARS, "rmsprop": RMSprop, "adamw": AdamW}


def build(job: Job, backbone: Sequence[Tensor], head: Sequence[Tensor]) -> torch.optim.Optimizer:
    """The rates are factors, which the scheduler multiplies by the real rate."""
    recipe = job.recipe
    settings = {"lr": 1.0, "decay": recipe.weight_decay, "l2": recipe.l2_regularization}
    settings |= recipe.optimizer_params.stated()
    if (exponent := settings.get("base_decay_exponent")) is not None:
        settings["gain"] = job.plan.global_batch * 2**exponent
        if settings["gain"] > 1:
            raise InputError(f"base_decay_exponent={exponent:g} makes rho = 1 - batch * 2^exponent negative; lower it")
    groups: list[Group] = [{"params": list(backbone)}, {"params": list(head), "lr": recipe.head_lr_factor}]
    return _BY_NAME[recipe.optimizer](groups, settings)
