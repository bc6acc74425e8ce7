"""The optimizers of Graphcore's CNN application, as Keras optimizers.

Import this module before loading a model that was compiled with one.
"""

import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any, cast

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule
from keras.src.saving.object_registration import GLOBAL_CUSTOM_NAMES

from treadle.errors import InputError

__all__ = ["LARS", "SGDW", "add_l2_regularization"]


@keras.saving.register_keras_serializable("treadle")
class SGDW(keras.optimizers.SGD):
    """SGD after `w -= weight_decay * w`. Keras's own `weight_decay` is multiplied by the learning rate; this is not.

    `weight_decay` is a number, a schedule, or a function with no arguments.
    """

    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any = 0.001,
        momentum: float = 0.0,
        nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(_as_rate(learning_rate), float(momentum), nesterov, weight_decay, **kwargs)

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        decay = self.weight_decay
        if callable(decay):
            decay = decay(self._iterations) if isinstance(decay, LearningRateSchedule) else decay()
        for variable in variables if decay is not None else ():
            if self._use_weight_decay(variable):
                self.assign_sub(variable, ops.cast(decay, variable.dtype) * variable)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"weight_decay": keras.saving.serialize_keras_object(self.weight_decay)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SGDW":
        decay = keras.saving.deserialize_keras_object(config["weight_decay"], custom_objects)
        return super().from_config(config | {"weight_decay": decay}, custom_objects)


@keras.saving.register_keras_serializable("treadle")
class LARS(keras.optimizers.Optimizer):
    """Momentum SGD with a rate for each weight, from the ratio of its norm to its gradient's.

    q = eeta * |w| / (|g| + weight_decay * |w| + epsilon), or 1 if either norm is 0
    v = momentum * v + learning_rate * q * (g + weight_decay * w)
    w -= v

    Args:
        epsilon: 0 stands for 1e-7.
        exclude_from_layer_adaptation: Patterns. A weight whose own name matches one has q = 1 and no decay.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        eeta: float = 0.001,
        epsilon: float = 0.0,
        exclude_from_layer_adaptation: Sequence[str] = ("beta", "gamma", "bias"),
        **kwargs: Any,
    ) -> None:
        super().__init__(_as_rate(learning_rate), weight_decay=weight_decay, **kwargs)
        self.momentum = momentum
        self.eeta = eeta
        self.epsilon = epsilon or 1e-7
        patterns = exclude_from_layer_adaptation
        self.exclude_from_layer_adaptation = [patterns] if isinstance(patterns, str) else list(patterns)

    def build(self, variables: Sequence[Any]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        weight, gradient = variable.value, ops.cast(gradient, variable.dtype)
        if not any(re.search(pattern, variable.name) for pattern in self.exclude_from_layer_adaptation):
            decay = (self.weight_decay or 0.0) if self._use_weight_decay(variable) else 0.0
            size, pull = weight.norm(), gradient.norm()
            trust = self.eeta * size / (pull + decay * size + self.epsilon)
            gradient = trust.where((size > 0) & (pull > 0), 1) * (gradient + decay * weight)
        velocity = self.velocities[self._get_variable_index(variable)]
        self.assign(velocity, self.momentum * velocity.value + ops.cast(learning_rate, variable.dtype) * gradient)
        self.assign_sub(variable, velocity)

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        """The decay is part of `update_step`."""

    def get_config(self) -> dict[str, Any]:
        own = ("momentum", "eeta", "epsilon", "exclude_from_layer_adaptation")
        return super().get_config() | {name: getattr(self, name) for name in own}


def add_l2_regularization(optimizer_class: type, l2_regularization: float) -> type:
    """Return a subclass of a Keras optimizer that adds `l2_regularization * w` to the gradient of every weight.

    That comes after loss scaling is undone, and before clipping.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, keras.optimizers.Optimizer)):
        raise TypeError(f"{optimizer_class!r} is not a Keras optimizer class")
    if issubclass(optimizer_class, keras.optimizers.LossScaleOptimizer):
        raise InputError("add the regularization to the optimizer inside the LossScaleOptimizer")
    if issubclass(optimizer_class, L2Regularized):
        return _regularized(optimizer_class.plain, optimizer_class.l2_regularization + l2_regularization)
    return _regularized(cast(Hashable, optimizer_class), float(l2_regularization))


@keras.saving.register_keras_serializable("treadle")
class L2Regularized:
    """What `add_l2_regularization` mixes in. A saved model names this class, which then rebuilds the right one."""

    plain: type
    l2_regularization: float

    def _backend_apply_gradients(self, grads: Sequence[Any], trainable_variables: Sequence[Any]) -> None:
        pairs = zip(grads, trainable_variables, strict=True)
        grads = [ops.cast(grad, variable.dtype) + self.l2_regularization * variable.value for grad, variable in pairs]
        super()._backend_apply_gradients(grads, trainable_variables)  # type: ignore[misc]

    def get_config(self) -> dict[str, Any]:
        plain = {"module": self.plain.__module__, "name": self.plain.__name__}
        plain["registered"] = keras.saving.get_registered_name(self.plain)
        return super().get_config() | {"l2_regularization": self.l2_regularization, "plain": plain}  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        names, strength = config.pop("plain"), config.pop("l2_regularization")
        plain = keras.saving.get_registered_object(names["registered"], custom_objects)
        if plain is None and names["module"].startswith("keras."):
            plain = getattr(keras.optimizers, names["name"], None)
        if plain is None:
            raise InputError(f"the optimizer class {names['name']} is unknown; register it, or pass custom_objects")
        regularized: Any = add_l2_regularization(plain, strength)
        return super(L2Regularized, regularized).from_config(config, custom_objects)  # type: ignore[misc]


@functools.cache
def _regularized(plain: type, strength: float) -> type:
    fields = {"plain": plain, "l2_regularization": strength, "__module__": __name__}
    made = type(L2Regularized.__name__, (L2Regularized, plain), fields)
    GLOBAL_CUSTOM_NAMES[made] = keras.saving.get_registered_name(L2Regularized)
    return made


def _as_rate(rate: Any) -> Any:
    """Keras refuses a whole number."""
    return rate if callable(rate) else float(rate)
