"""The optimizers that `--optimizer` names. Each first adds `l2 * w` to the gradient of every weight."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.engine.distributed import unsharded
from treadle.engine.optim import (
    Operands,
    RuleOptimizer,
    adam_scalars,
    add_l2,
    apply_adam,
    decay_weight_,
    lars_update,
    momentum,
    orthogonalise,
    rms_normalize,
    slot,
)
from treadle.errors import InputError
from treadle.vision.job import Job


class MomentumSGD(RuleOptimizer):
    """w -= lr*decay*w; v = momentum*v - lr*g; w += v. Unlike `torch.optim.SGD`, v includes lr and not the decay."""

    former_name = "SGDW"

    @staticmethod
    def prepare(group: dict[str, Any], weight: Tensor, state: dict[str, Any]) -> Operands:
        scalars = [group["lr"], group.get("momentum", 0), 1 - group["lr"] * group["decay"], group["l2"]]
        return Operands([slot(state, "velocity", weight)], scalars, [])

    @staticmethod
    def apply(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Iterable[Any]) -> None:
        [velocity], (lr, beta, decay_factor, l2) = slots, scalars
        velocity.copy_(momentum(velocity, -lr * add_l2(gradient, weight, l2), beta))
        decay_weight_(weight, decay_factor).add_(velocity)


class LARS(RuleOptimizer):
    """Momentum SGD with weight decay, scaled by LARS's trust ratio. 1-D weights get neither the decay nor the ratio."""

    @staticmethod
    def prepare(group: dict[str, Any], weight: Tensor, state: dict[str, Any]) -> Operands:
        decay, eps = group.get("weight_decay", group["decay"]), group.get("epsilon") or 1e-7
        scalars = [group["lr"], group.get("momentum", 0), decay, group["l2"], group.get("eeta", 0.001), eps]
        return Operands([slot(state, "velocity", weight)], scalars, [weight.ndim > 1])

    @staticmethod
    def apply(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Iterable[Any], adapt: bool) -> None:
        [velocity], (lr, beta, decay, l2, eeta, eps) = slots, scalars
        gradient = add_l2(gradient, weight, l2)
        update = lars_update(gradient, weight, decay, eeta, eps) if adapt else gradient
        weight.sub_(velocity.copy_(momentum(velocity, lr * update, beta)))


class RMSprop(RuleOptimizer):
    """w -= lr*decay*w; s = (1 - gain)*s + gain*g²; v = momentum*v + lr*g / sqrt(s + epsilon); w -= v.

    As in Keras 2, epsilon is outside the root when there is no momentum.
    """

    @staticmethod
    def prepare(group: dict[str, Any], weight: Tensor, state: dict[str, Any]) -> Operands:
        lr, beta, eps = group["lr"], group.get("momentum", 0), group.get("epsilon") or 1e-7
        scalars = [lr, beta, 1 - lr * group["decay"], group["l2"], group.get("gain", 0.1), eps]
        return Operands([slot(state, "square", weight), slot(state, "velocity", weight)], scalars, [beta > 0])

    @staticmethod
    def apply(weight: Tensor, gradient: Tensor, slots: list[Tensor], scalars: Iterable[Any], eps_inside: bool) -> None:
        (mean_square, velocity), (lr, beta, decay_factor, l2, gain, eps) = slots, scalars
        gradient = add_l2(gradient, weight, l2)
        mean_square.copy_(momentum(mean_square, gradient.square(), 1 - gain, gain))
        velocity.copy_(momentum(velocity, rms_normalize(lr * gradient, mean_square, eps, eps_inside), beta))
        decay_weight_(weight, decay_factor).sub_(velocity)


class AdamW(RuleOptimizer):
    """`torch.optim.AdamW`, with no decay on biases and norm layers' weights."""

    apply = staticmethod(apply_adam)

    @staticmethod
    def prepare(group: dict[str, Any], weight: Tensor, state: dict[str, Any]) -> Operands:
        step = state["step"] = state.get("step", 0) + 1
        scalars = adam_scalars(step, group["lr"], group.get("beta_1", 0.9), group.get("beta_2", 0.999))
        eps, decay_factor = group.get("epsilon") or 1e-8, 1 - group["lr"] * group["decay"] * (weight.ndim > 1)
        slots = [slot(state, "mean", weight), slot(state, "square", weight)]
        return Operands(slots, [*scalars, eps, decay_factor, group["l2"]], [])


class Muon(RuleOptimizer):
    """`torch.optim.Muon` with "match_rms_adamw" for each hidden layer's weight, as a matrix with a row for each output.

    The last layer takes `AdamW`'s step, at the same learning rate, and so does a weight with only one row or column.
    """

    @staticmethod
    def prepare(group: dict[str, Any], weight: Tensor, state: dict[str, Any]) -> Operands:
        rows = weight.shape[-1 if group["outputs_last"] else 0] if group.get("hidden") and weight.ndim else 1
        if rows in (1, weight.numel()):
            return AdamW.prepare(group, weight, state)
        scalars = [group["lr"], group.get("momentum", 0.9), 1 - group["lr"] * group["decay"], group["l2"]]
        return Operands([slot(state, "velocity", weight)], scalars, [True, group["outputs_last"]])

    @staticmethod
    def apply(
        weight: Tensor,
        gradient: Tensor,
        slots: list[Tensor],
        scalars: Iterable[Any],
        hidden: bool = False,
        outputs_last: bool = False,
    ) -> None:
        if not hidden:
            apply_adam(weight, gradient, slots, scalars)
            return
        [velocity], (lr, beta, decay_factor, l2), axis = slots, scalars, -1 if outputs_last else 0
        gradient = add_l2(gradient, weight, l2)
        update = unsharded(momentum(velocity.copy_(momentum(velocity, gradient, beta)), gradient, beta))
        update = update.movedim(axis, 0)
        matrix = orthogonalise(update.flatten(1))
        step = (matrix * (0.2 * max(matrix.shape) ** 0.5 * lr)).reshape(update.shape).movedim(0, axis)
        decay_weight_(weight, decay_factor).sub_(step)


_BY_NAME = {"sgd": MomentumSGD, "lars": LARS, "rmsprop": RMSprop, "adamw": AdamW, "muon": Muon}


def build(
    job: Job, backbone: Sequence[Tensor], head: Sequence[Tensor], *, outputs_last: bool = False
) -> torch.optim.Optimizer:
    """Return the job's optimizer. A group's `lr` is a multiplier, because `LambdaLR` supplies the actual rate.

    `outputs_last` says that a weight's last axis is its layer's outputs, as in Keras, and not its first.
    """
    recipe = job.recipe
    settings = {"lr": 1.0, "decay": recipe.weight_decay, "l2": recipe.l2_regularization}
    settings |= recipe.optimizer_params.stated()
    if (exponent := settings.get("base_decay_exponent")) is not None:
        settings["gain"] = job.plan.global_batch * 2**exponent
        if settings["gain"] > 1:
            raise InputError(f"base_decay_exponent={exponent:g} makes rho = 1 - batch * 2^exponent negative; lower it")
    groups: list[dict[str, Any]] = [{"params": list(backbone)}, {"params": list(head), "lr": recipe.head_lr_factor}]
    if recipe.optimizer == "muon":
        groups[0] |= {"hidden": True, "outputs_last": outputs_last}
    return _BY_NAME[recipe.optimizer](groups, settings)
