"""The optimizers' formulas, for one weight.

A constant setting is a Python number, and any other a tensor, so that a new value never recompiles.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popart.enums import AdamMode, AdaptiveMode, SGDAccumulatorAndMomentum, WeightDecayMode
from popart.names import ACCL, ACCL1, ACCL2, ACCL3, STEP
from treadle.engine.core import Tensors


def _is_zero(value: Any) -> bool:
    return not isinstance(value, Tensor) and value == 0


def _plus(x: Tensor, factor: Any, y: Tensor) -> Tensor:
    """Return `x + factor * y`."""
    return x if _is_zero(factor) else x.addcmul(y, factor) if isinstance(factor, Tensor) else x.add(y, alpha=factor)


@dataclass
class Rule(ABC):
    """`step` goes in two halves, with the clipping of norms between them. State is by prefix, and is replaced."""

    values: Mapping[str, Any]
    choices: Mapping[str, Any]

    @abstractmethod
    def start(self, weight: Tensor) -> Tensors:
        """Return the state before the first update."""

    def clipped(self, weight: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> tuple[Tensor, Any]:
        """Return what is clipped, and the factor on it that its norm includes. `scale` is the loss's."""
        return gradient, 1

    @abstractmethod
    def moved(self, weight: Tensor, clipped: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> Tensor:
        """Return the new weight."""

    def _decays(self, weight: Tensor, gradient: Tensor) -> tuple[Tensor, Any]:
        """Return the gradient with any L2 term, and the rate of any decoupled decay."""
        if self.choices["weight_decay_mode"] == WeightDecayMode.Decay:
            return gradient, self.values["weightDecay"]
        return _plus(gradient, self.values["weightDecay"], weight), 0


class Sgd(Rule):
    """The stored velocity is scaled. `Combined` stores it with the next step's momentum and decay applied."""

    def start(self, weight: Tensor) -> Tensors:
        if _is_zero(self.values["momentum"]):
            return {}
        return (
            {ACCL: self._ahead(torch.zeros_like(weight), weight)}
            if self._combined
            else {ACCL1: torch.zeros_like(weight)}
        )

    def clipped(self, weight: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> tuple[Tensor, Any]:
        if not state:
            return gradient, scale
        [key], values = state, self.values
        stored = state[key] if self._combined else self._ahead(state[key], weight)
        state[key] = _plus(stored, (1 - values["dampening"]) * values["velocityScaling"], gradient)
        return state[key], 1

    def moved(self, weight: Tensor, clipped: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> Tensor:
        values = self.values
        if state:
            step, share = clipped, 1 / values["velocityScaling"]
        else:
            step, share, gradient = _plus(clipped, values["weightDecay"], weight), 1 - values["dampening"], clipped
        if not _is_zero(values["nesterov"]):
            ahead = _plus(_plus(gradient, values["weightDecay"], weight), values["momentum"] * share, step)
            step, share = torch.where(torch.as_tensor(values["nesterov"] != 0), ahead, step * share), 1
        weight = _plus(weight, -values["learningRate"] * share, step)
        if state and self._combined:
            state[ACCL] = self._ahead(state[ACCL], weight)
        return weight

    @property
    def _combined(self) -> bool:
        return self.choices["mode"] == SGDAccumulatorAndMomentum.Combined

    def _ahead(self, velocity: Tensor, weight: Tensor) -> Tensor:
        values = self.values
        decay = (
            0
            if _is_zero(values["weightDecay"])
            else (1 - values["dampening"]) * values["weightDecay"] * values["velocityScaling"]
        )
        return _plus(velocity * values["momentum"], decay, weight)


class Adam(Rule):
    """Scaled state is that of the scaled gradient, which keeps it in the range of float16."""

    def start(self, weight: Tensor) -> Tensors:
        steps = (
            {} if self.choices["mode"] in (AdamMode.AdamNoBias, AdamMode.LambNoBias) else {STEP: weight.new_zeros(())}
        )
        return {ACCL1: torch.zeros_like(weight), ACCL2: torch.zeros_like(weight)} | steps

    def moved(self, weight: Tensor, clipped: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> Tensor:
        values, mode = self.values, self.choices["mode"]
        (gradient, decay), beta1, beta2, eps = (
            self._decays(weight, clipped),
            values["beta1"],
            values["beta2"],
            values["eps"],
        )
        if self.choices["scaled"]:
            gradient, eps = gradient * scale, eps * scale
        first = state[ACCL1] = _plus(state[ACCL1] * beta1, 1 - beta1, gradient)
        if mode == AdamMode.AdaMax:
            second = state[ACCL2] = torch.maximum(state[ACCL2] * beta2, gradient.abs())
        else:
            second = state[ACCL2] = _plus(state[ACCL2] * beta2, 1 - beta2, gradient.square())
        if STEP in state:
            steps = state[STEP] = state[STEP] + 1
            # In float32, 1 - 0.999 has only four digits.
            first = first / (1 - beta1 ** steps.double())
            second = second if mode == AdamMode.AdaMax else second / (1 - beta2 ** steps.double())
        step, rate = (
            _plus(first / ((second if mode == AdamMode.AdaMax else second.sqrt()) + eps), decay, weight),
            values["learningRate"],
        )
        if mode in (AdamMode.Lamb, AdamMode.LambNoBias):
            size, length = (
                torch.linalg.vector_norm(weight).clamp(max=values["maxWeightNorm"]),
                torch.linalg.vector_norm(step),
            )
            rate = rate * torch.where((size == 0) | (length == 0), 1, size / length)
        return _plus(weight, -rate, step)


class Adaptive(Rule):
    def start(self, weight: Tensor) -> Tensors:
        state = {ACCL1: torch.full_like(weight, int(self.choices["tf_variant"]))}
        if self.choices["mode"] in (AdaptiveMode.CenteredRMSProp, AdaptiveMode.AdaDelta):
            state[ACCL2] = torch.zeros_like(weight)
        return state if _is_zero(self.values["momentum"]) else state | {ACCL3: torch.zeros_like(weight)}

    def moved(self, weight: Tensor, clipped: Tensor, gradient: Tensor, state: Tensors, scale: Any) -> Tensor:
        values, mode, tensorflow = self.values, self.choices["mode"], self.choices["tf_variant"]
        (gradient, decay), alpha, eps, rate = (
            self._decays(weight, gradient),
            values["alpha"],
            values["eps"],
            values["learningRate"],
        )

        def average(key: str, new: Tensor) -> Tensor:
            state[key] = state[key] + new if mode == AdaptiveMode.AdaGrad else _plus(state[key] * alpha, 1 - alpha, new)
            return state[key]

        squares = average(ACCL1, gradient.square())
        if mode == AdaptiveMode.CenteredRMSProp:
            squares = squares - average(ACCL2, gradient).square()
        if mode == AdaptiveMode.AdaDelta:
            step = gradient * (state[ACCL2] + eps).sqrt() / (squares + eps).sqrt()
            average(ACCL2, step.square())
        else:
            step = gradient / ((squares + eps).sqrt() if tensorflow else squares.sqrt() + eps)
        if ACCL3 in state:
            # TensorFlow's momentum has the rate inside it.
            step, rate = (step * rate, 1) if tensorflow else (step, rate)
            step = state[ACCL3] = _plus(step, values["momentum"], state[ACCL3])
        return _plus(weight, -rate, _plus(step, decay, weight))


RULES: dict[str, Callable[..., Rule]] = {"SGD": Sgd, "Adam": Adam, "Adaptive": Adaptive}
