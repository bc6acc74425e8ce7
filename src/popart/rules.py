"""The update formulas of PopART's optimizers, each for one weight, built from the engine's optimizer functions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popart.enums import AdamMode, AdaptiveMode, SGDAccumulatorAndMomentum, WeightDecayMode
from popart.prefixes import ACCL, ACCL1, ACCL2, ACCL3, STEP
from treadle.engine.core import Tensors
from treadle.engine.hardware import widest_float
from treadle.engine.optim import add_scaled, is_zero, lamb_trust_ratio, momentum, moving_average, rms_normalize


@dataclass
class Rule(ABC):
    """One weight's update: `before_clip`, then clipping by norm, then `update`.

    Both methods may replace entries of `state`, whose keys are tensor name prefixes such as `ACCL1`.
    """

    values: Mapping[str, Any]
    options: Mapping[str, Any]

    @abstractmethod
    def initial_state(self, weight: Tensor) -> Tensors: ...

    def before_clip(self, weight: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> tuple[Tensor, Any]:
        """Return the tensor to clip, and a factor to multiply its norm by. `scale` is the loss scale."""
        return gradient, 1

    @abstractmethod
    def update(self, weight: Tensor, clipped: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> Tensor:
        """Return the new weight."""

    def _split_decay(self, weight: Tensor, gradient: Tensor) -> tuple[Tensor, Any]:
        """Return (gradient, decay rate). Decoupled decay is returned as the rate, and L2 is added to the gradient."""
        if self.options["weight_decay_mode"] == WeightDecayMode.Decay:
            return gradient, self.values["weightDecay"]
        return add_scaled(gradient, self.values["weightDecay"], weight), 0


class Sgd(Rule):
    """SGD. The stored velocity is multiplied by `velocityScaling`.

    In Combined mode (`ACCL`), it is stored with the next step's momentum and weight decay already applied.
    """

    def initial_state(self, weight: Tensor) -> Tensors:
        if is_zero(self.values["momentum"]):
            return {}
        zeros = torch.zeros_like(weight)
        combined = self.options["mode"] == SGDAccumulatorAndMomentum.Combined
        return {ACCL: self._momentum_and_decay(zeros, weight)} if combined else {ACCL1: zeros}

    def before_clip(self, weight: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> tuple[Tensor, Any]:
        if not state:
            return gradient, scale
        [key], values = state, self.values
        velocity = state[key] if key == ACCL else self._momentum_and_decay(state[key], weight)
        state[key] = add_scaled(velocity, (1 - values["dampening"]) * values["velocityScaling"], gradient)
        return state[key], 1

    def update(self, weight: Tensor, clipped: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> Tensor:
        values, decay = self.values, self.values["weightDecay"]
        if state:
            update, factor = clipped, 1 / values["velocityScaling"]
        else:
            update, factor, gradient = add_scaled(clipped, decay, weight), 1 - values["dampening"], clipped
        if not is_zero(values["nesterov"]):
            nesterov = add_scaled(add_scaled(gradient, decay, weight), values["momentum"] * factor, update)
            update, factor = torch.where(torch.as_tensor(values["nesterov"] != 0), nesterov, update * factor), 1
        weight = add_scaled(weight, -values["learningRate"] * factor, update)
        if ACCL in state:
            state[ACCL] = self._momentum_and_decay(state[ACCL], weight)
        return weight

    def _momentum_and_decay(self, velocity: Tensor, weight: Tensor) -> Tensor:
        values, decay = self.values, self.values["weightDecay"]
        gain = 0 if is_zero(decay) else (1 - values["dampening"]) * decay * values["velocityScaling"]
        return momentum(velocity, weight, values["momentum"], gain)


class Adam(Rule):
    """Adam, AdaMax and Lamb. `scaled_optimizer_state` keeps the loss scale in the moments, so they fit float16."""

    def initial_state(self, weight: Tensor) -> Tensors:
        state = {ACCL1: torch.zeros_like(weight), ACCL2: torch.zeros_like(weight)}
        no_bias_correction = self.options["mode"] in (AdamMode.AdamNoBias, AdamMode.LambNoBias)
        return state if no_bias_correction else state | {STEP: weight.new_zeros(())}

    def update(self, weight: Tensor, clipped: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> Tensor:
        values, mode = self.values, self.options["mode"]
        lr, beta1, beta2, eps = values["learningRate"], values["beta1"], values["beta2"], values["eps"]
        gradient, decay = self._split_decay(weight, clipped)
        if self.options["scaled"]:
            gradient, eps = gradient * scale, eps * scale
        mean = state[ACCL1] = moving_average(state[ACCL1], gradient, beta1)
        if STEP in state:
            state[STEP] = state[STEP] + 1
            mean = mean / _bias_correction(beta1, state[STEP])
        if mode == AdamMode.AdaMax:
            state[ACCL2] = torch.maximum(state[ACCL2] * beta2, gradient.abs())
            update = mean / (state[ACCL2] + eps)
        else:
            square = state[ACCL2] = moving_average(state[ACCL2], gradient.square(), beta2)
            square = square / _bias_correction(beta2, state[STEP]) if STEP in state else square
            update = rms_normalize(mean, square, eps)
        update = add_scaled(update, decay, weight)
        if mode in (AdamMode.Lamb, AdamMode.LambNoBias):
            lr = lr * lamb_trust_ratio(update, weight, values["maxWeightNorm"])
        return add_scaled(weight, -lr, update)


def _bias_correction(beta: Any, step: Tensor) -> Tensor:
    """Return 1 - beta ** step. float32 gets 1 - 0.999 right to only 4 digits, so without float64 use `expm1`."""
    if widest_float(step.device) == torch.float64:
        return 1 - beta ** step.double()
    return -torch.expm1(step * (beta.log() if isinstance(beta, Tensor) else math.log(beta) if beta else -math.inf))


class Adaptive(Rule):
    def initial_state(self, weight: Tensor) -> Tensors:
        state = {ACCL1: torch.full_like(weight, int(self.options["tf_variant"]))}
        if self.options["mode"] in (AdaptiveMode.CenteredRMSProp, AdaptiveMode.AdaDelta):
            state[ACCL2] = torch.zeros_like(weight)
        return state if is_zero(self.values["momentum"]) else state | {ACCL3: torch.zeros_like(weight)}

    def update(self, weight: Tensor, clipped: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> Tensor:
        values, mode, tf_variant = self.values, self.options["mode"], self.options["tf_variant"]
        lr, alpha, eps = values["learningRate"], values["alpha"], values["eps"]
        gradient, decay = self._split_decay(weight, gradient)
        if mode == AdaptiveMode.AdaGrad:
            square = state[ACCL1] = state[ACCL1] + gradient.square()
        else:
            square = state[ACCL1] = moving_average(state[ACCL1], gradient.square(), alpha)
        if mode == AdaptiveMode.CenteredRMSProp:
            state[ACCL2] = moving_average(state[ACCL2], gradient, alpha)
            square = square - state[ACCL2].square()
        if mode == AdaptiveMode.AdaDelta:
            update = rms_normalize(gradient * (state[ACCL2] + eps).sqrt(), square, eps, eps_inside=True)
            state[ACCL2] = moving_average(state[ACCL2], update.square(), alpha)
        else:
            update = rms_normalize(gradient, square, eps, eps_inside=tf_variant)
        if ACCL3 in state:
            update, lr = (update * lr, 1) if tf_variant else (update, lr)  # TensorFlow's velocity includes lr.
            update = state[ACCL3] = add_scaled(update, values["momentum"], state[ACCL3])
        return add_scaled(weight, -lr, add_scaled(update, decay, weight))


RULES: dict[str, Callable[..., Rule]] = {"SGD": Sgd, "Adam": Adam, "Adaptive": Adaptive}
