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

from treadle.engine.optim import add_l2, lars_update, momentum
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
    """Momentum SGD that scales each weight's learning rate by the trust ratio q.

    q = eeta * |w| / (|g| + weight_decay * |w| + epsilon), or 1 if either norm is 0
    v = momentum * v + learning_rate * q * (g + weight_decay * w)
    w -= v

    Args:
        epsilon: If 0, 1e-7 is used instead.
        exclude_from_layer_adaptation: Regular expressions. A variable whose `name` matches has q = 1 and no decay.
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
        update, lr = ops.cast(gradient, variable.dtype), ops.cast(learning_rate, variable.dtype)
        if not any(re.search(pattern, variable.name) for pattern in self.exclude_from_layer_adaptation):
            decay = (self.weight_decay or 0.0) if self._use_weight_decay(variable) else 0.0
            update = lars_update(update, variable.value, decay, self.eeta, self.epsilon)
        velocity = self.velocities[self._get_variable_index(variable)]
        self.assign(velocity, momentum(velocity.value, lr * update, self.momentum))
        self.assign_sub(variable, velocity)

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        """Do nothing: the decay is part of `update_step`."""

    def get_config(self) -> dict[str, Any]:
        names = ("momentum", "eeta", "epsilon", "exclude_from_layer_adaptation")
        return super().get_config() | {name: getattr(self, name) for name in names}


def add_l2_regularization(optimizer_class: type, l2_regularization: float) -> type:
    """Return a subclass of a Keras optimizer that adds `l2_regularization * w` to the gradient of every weight.

    The term is added after the gradients are unscaled, and before they are clipped.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, keras.optimizers.Optimizer)):
        raise TypeError(f"{optimizer_class!r} is not a Keras optimizer class")
    if issubclass(optimizer_class, keras.optimizers.LossScaleOptimizer):
        raise InputError("add the regularization to the optimizer inside the LossScaleOptimizer")
    if issubclass(optimizer_class, L2Regularized):
        return _regularized(optimizer_class.base_class, optimizer_class.l2_regularization + l2_regularization)
    return _regularized(cast(Hashable, optimizer_class), float(l2_regularization))


@keras.saving.register_keras_serializable("treadle")
class L2Regularized:
    """The mixin of `add_l2_regularization`. A saved model names this class, and `from_config` rebuilds the subclass."""

    base_class: type
    l2_regularization: float

    def _backend_apply_gradients(self, grads: Sequence[Any], trainable_variables: Sequence[Any]) -> None:
        pairs = zip(grads, trainable_variables, strict=True)
        grads = [add_l2(ops.cast(grad, v.dtype), v.value, self.l2_regularization) for grad, v in pairs]
        super()._backend_apply_gradients(grads, trainable_variables)  # type: ignore[misc]

    def get_config(self) -> dict[str, Any]:
        base = {"module": self.base_class.__module__, "name": self.base_class.__name__}
        base["registered"] = keras.saving.get_registered_name(self.base_class)
        return super().get_config() | {"l2_regularization": self.l2_regularization, "plain": base}  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        names, strength = config.pop("plain"), config.pop("l2_regularization")
        base = keras.saving.get_registered_object(names["registered"], custom_objects)
        if base is None and names["module"].startswith("keras."):
            base = getattr(keras.optimizers, names["name"], None)
        if base is None:
            raise InputError(f"the optimizer class {names['name']} is unknown; register it, or pass custom_objects")
        regularized: Any = add_l2_regularization(base, strength)
        return super(L2Regularized, regularized).from_config(config, custom_objects)  # type: ignore[misc]


@functools.cache
def _regularized(base: type, strength: float) -> type:
    fields = {"base_class": base, "l2_regularization": strength, "__module__": __name__}
    subclass = type(L2Regularized.__name__, (L2Regularized, base), fields)
    GLOBAL_CUSTOM_NAMES[subclass] = keras.saving.get_registered_name(L2Regularized)
    return subclass


def _as_rate(rate: Any) -> Any:
    """Convert an int learning rate to float, because Keras refuses ints."""
    return rate if callable(rate) else float(rate)
