"""Patches Keras 3's optimizers with the arguments and methods of Keras 2."""

import functools
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import keras
import torch
from keras.optimizers import LossScaleOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from torch import Tensor

from treadle.compat.names import PORTING, export
from treadle.compat.patching import ArgumentMap, Function, monkeypatch, patch_for_scripts
from treadle.compat.replicas.gradients import aggregated, sum_over_replicas
from treadle.compat.tape import GradientTape, differentiate
from treadle.compat.tensors import convert
from treadle.errors import InputError, UnsupportedError

_KERAS_2_HOOKS = (
    *("_aggregate_gradients", "_compute_gradients", "_create_slots", "_resource_apply_dense", "_transform_gradients"),
    *("_transform_loss", "_transform_unaggregated_gradients"),
)


@monkeypatch(BaseOptimizer, "__init__")
def _init_optimizer(init: Function, self: Any, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
    for name in filter(functools.partial(hasattr, self), _KERAS_2_HOOKS):
        raise UnsupportedError(f"{type(self).__name__} defines {name}, which Keras 3 never calls. {PORTING}")
    rate, decay = kwargs.pop("lr", learning_rate), kwargs.pop("decay", 0)
    transformers = kwargs.pop("gradient_transformers", None)
    variable = rate if isinstance(rate, keras.Variable) else None
    rate = float(rate) if isinstance(rate, (Real, Tensor, keras.Variable)) else rate
    if decay and (variable is not None or not isinstance(rate, float)):
        raise UnsupportedError("decay needs a learning rate that is a number; put the decay in the schedule")
    rate = keras.optimizers.schedules.InverseTimeDecay(rate, 1, decay) if decay else rate
    init(self, rate, *args, **kwargs)
    if variable is not None:  # Use the caller's variable itself, so that assigning to it changes the rate.
        self._variables[:] = [variable if v is self._learning_rate else v for v in self._variables]
        vars(self)["_learning_rate"] = variable
    if transformers and (self.clipnorm or self.clipvalue or self.global_clipnorm):
        raise InputError("an optimizer with gradient_transformers cannot also clip; clip in a transformer")
    self.gradient_transformers = list(transformers or ())
    self._has_decay = bool(decay)


ArgumentMap(only={"gradient_aggregator": None}).patch(BaseOptimizer, what="an optimizer")


@monkeypatch(keras.optimizers.SGD, "__init__")
def _init_sgd(init: Function, self: Any, learning_rate: Any = 0.01, momentum: Any = 0, *args: Any, **kw: Any) -> None:
    init(self, learning_rate, float(momentum), *args, **kw)


_EPSILON = ArgumentMap(converted={"epsilon": lambda value: keras.config.epsilon() if value is None else value})
for _name in ("Adadelta", "Adagrad", "Adam", "Adamax", "Nadam", "RMSprop"):
    _EPSILON.patch(getattr(keras.optimizers, _name))


@monkeypatch(BaseOptimizer, "_backend_apply_gradients")
def _transform_and_apply(apply: Function, self: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    pairs = list(zip(grads, variables, strict=True))
    for transform in self.gradient_transformers:
        pairs = [(convert(gradient), variable) for gradient, variable in transform(pairs) if gradient is not None]
    apply(self, [gradient for gradient, _ in pairs], [variable for _, variable in pairs])


def _method_of(cls: type) -> Callable[[Function], None]:
    return lambda method: setattr(cls, method.__name__, method)


@_method_of(BaseOptimizer)
def get_gradients(self: Any, loss: Any, params: Any) -> list[Any]:
    scaling, sources = isinstance(self, LossScaleOptimizer), keras.tree.flatten(params)
    with torch.enable_grad():
        target = self.get_scaled_loss(loss) if scaling else loss
    gradients = differentiate([target], sources, None, retain_graph=True, create_graph=False)
    for gradient, source in zip(gradients, sources, strict=True):
        if gradient is None:
            name = getattr(source, "path", "a tensor")
            raise InputError(f"the loss has no gradient for {name}; compute it inside a tf.GradientTape")
    return self.get_unscaled_gradients(gradients) if scaling else gradients


@_method_of(BaseOptimizer)
def minimize(self: Any, loss: Any, var_list: Any, grad_loss: Any = None, name: Any = None, tape: Any = None) -> Any:
    return self.apply_gradients(self._gradients_of(loss, var_list, grad_loss, tape))


@_method_of(BaseOptimizer)
def _gradients_of(self: Any, loss: Any, var_list: Any, grad_loss: Any, tape: Any) -> Iterable[Any]:
    if tape is None and not callable(loss):
        raise InputError("minimize needs a loss that is a function, or the tape that recorded it")
    scaling = isinstance(self, LossScaleOptimizer)
    with tape or GradientTape() as tape:
        loss = loss() if callable(loss) else loss
        target = self.get_scaled_loss(loss) if scaling else loss
    variables = keras.tree.flatten(var_list() if callable(var_list) else var_list)
    gradients = tape.gradient(target, variables, grad_loss)
    return zip(self.get_unscaled_gradients(gradients) if scaling else gradients, variables, strict=True)


@monkeypatch(BaseOptimizer, "apply_gradients")
def _apply_gradients(
    apply: Function,
    self: Any,
    grads_and_vars: Iterable[Any],
    name: Any = None,
    experimental_aggregate_gradients: bool = True,
) -> Any:
    pairs = [(None if gradient is None else convert(gradient), variable) for gradient, variable in grads_and_vars]
    if experimental_aggregate_gradients:
        totals = sum_over_replicas([gradient for gradient, _ in pairs])
        pairs = [(total, variable) for total, (_, variable) in zip(totals, pairs, strict=True)]
    with torch.no_grad(), aggregated():
        if isinstance(self, LossScaleOptimizer):
            # Keras 2 callers pass unscaled gradients. Scale them again, because Keras 3's `apply` will unscale them.
            pairs = [(None if g is None else _at_least_float32(g) * self.loss_scale, variable) for g, variable in pairs]
        apply(self, pairs)
    return self.iterations


@_method_of(BaseOptimizer)
def _decayed_lr(self: Any, var_dtype: Any) -> Tensor:
    return convert(self.learning_rate, var_dtype).clone()


@_method_of(LossScaleOptimizer)
def get_scaled_loss(self: Any, loss: Any) -> Tensor:
    loss = convert(loss)
    return loss * self.loss_scale.to(loss.dtype)


@_method_of(LossScaleOptimizer)
def get_unscaled_gradients(self: Any, grads: Iterable[Any]) -> list[Any]:
    return [None if gradient is None else gradient * (1 / self.loss_scale).to(gradient.dtype) for gradient in grads]


def _rate_before_decay(self: Any) -> Any:
    self = getattr(self, "inner_optimizer", self)
    return convert(self._learning_rate.initial_learning_rate) if self._has_decay else self.learning_rate


patch_for_scripts(BaseOptimizer, "learning_rate", _rate_before_decay)
BaseOptimizer.lr = property(_rate_before_decay, lambda self, rate: setattr(self, "learning_rate", rate))
LossScaleOptimizer.dynamic = property(lambda self: self.dynamic_growth_steps is not None)
LossScaleOptimizer.loss_scale = property(
    lambda self: convert(self.dynamic_scale if self.built else self.initial_scale, "float32").clone()
)


@monkeypatch(LossScaleOptimizer, "__init__")
def _init_loss_scale(init: Function, self: Any, inner_optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """Translate `dynamic=False` to `dynamic_growth_steps=None`, which the engine also reads as a static scale."""
    if args and isinstance(args[0], bool):
        order = ArgumentMap(order=("dynamic", "initial_scale", "dynamic_growth_steps"))
        args, kwargs = (), order.translate("LossScaleOptimizer", args, kwargs)[1]
    if "dynamic" in kwargs:
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
    if not kwargs.pop("dynamic", True):
        if "initial_scale" not in kwargs or "dynamic_growth_steps" in kwargs:
            raise InputError("LossScaleOptimizer(dynamic=False) needs initial_scale, and no dynamic_growth_steps")
        kwargs["dynamic_growth_steps"] = None
    init(self, inner_optimizer, *args, **kwargs)


@monkeypatch(LossScaleOptimizer, "_common_apply")
def _apply_with_static_scale(apply: Function, self: Any, grads: Any, trainable_variables: Any = None) -> None:
    if self.dynamic:
        apply(self, grads, trainable_variables)
    elif self.check_finite(grads):
        variables = trainable_variables or self._trainable_variables
        self.inner_optimizer.apply(self._unscale_grads(grads, variables), variables)


@export("keras.mixed_precision.experimental.LossScaleOptimizer")
def _experimental_loss_scale_optimizer(optimizer: Any, loss_scale: Any) -> Any:
    dynamic = loss_scale == "dynamic"
    return LossScaleOptimizer(optimizer, dynamic=dynamic, initial_scale=None if dynamic else loss_scale)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
