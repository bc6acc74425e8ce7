"""Keras 2's update formulas, where Keras 3's differ."""

from collections.abc import Sequence
from typing import Any

import keras
import torch
from keras import optimizers
from keras.src.backend.torch.optimizers import torch_adagrad, torch_nadam, torch_rmsprop
from keras.src.optimizers.base_optimizer import BaseOptimizer
from torch import Tensor

from treadle.compat.patching import Function, monkeypatch
from treadle.keras.optimizers import SGDW

_SLOTS = {
    optimizers.Adadelta: {"accum_grad": "_accumulated_grads", "accum_var": "_accumulated_delta_vars"},
    optimizers.Adagrad: {"accumulator": "_accumulators"},
    optimizers.Adam: {"m": "_momentums", "v": "_velocities", "vhat": "_velocity_hats"},
    optimizers.Adamax: {"m": "_m", "v": "_u"},
    optimizers.Ftrl: {"accumulator": "_accumulators", "linear": "_linears"},
    optimizers.Nadam: {"m": "_momentums", "v": "_velocities"},
    optimizers.RMSprop: {"rms": "_velocities", "momentum": "_momentums", "mg": "_average_gradients"},
    optimizers.SGD: {"momentum": "momentums"},
}
"""Each optimizer's state: Keras 2's name for a slot, and the attribute that lists it for each variable in Keras 3."""


def slots_of(optimizer: Any) -> dict[str, list[Any]]:
    """Return the slots that a built optimizer has, by Keras 2's names."""
    names = next((names for cls, names in _SLOTS.items() if isinstance(optimizer, cls)), {})
    return {name: slots for name, attribute in names.items() if (slots := getattr(optimizer, attribute, None))}


def _slots(optimizer: Any, variable: Any) -> dict[str, Any]:
    return {name: slots[optimizer._get_variable_index(variable)] for name, slots in slots_of(optimizer).items()}


def _average(slot: Any, value: Tensor, decay: float) -> Tensor:
    slot.assign(slot.value * decay + value * (1 - decay))
    return slot.value


def _adagrad(self: Any, gradient: Tensor, variable: Any, rate: Any) -> None:
    total = _slots(self, variable)["accumulator"]
    total.assign_add(gradient.square())
    variable.assign_sub(rate * gradient / (total.value.sqrt() + self.epsilon))


def _rmsprop(self: Any, gradient: Tensor, variable: Any, rate: Any) -> None:
    """`epsilon` goes under the square root only with momentum."""
    slots = _slots(self, variable)
    square = _average(slots["rms"], gradient.square(), self.rho)
    if self.centered:
        square = square - _average(slots["mg"], gradient, self.rho).square()
    if (velocity := slots.get("momentum")) is None:
        variable.assign_sub(rate * gradient / (square.sqrt() + self.epsilon))
    else:
        velocity.assign(velocity.value * self.momentum + rate * gradient / (square + self.epsilon).sqrt())
        variable.assign_sub(velocity.value)


def _nadam_momentum(self: Any, steps_ahead: int) -> Tensor:
    step = (self.iterations + steps_ahead).to(self._u_product.value.dtype)
    return self.beta_1 * (1 - 0.5 * 0.96 ** (self._schedule_decay * step))


def _nadam(self: Any, gradient: Tensor, variable: Any, rate: Any) -> None:
    slots, product = _slots(self, variable), self._u_product.value
    now, following = _nadam_momentum(self, 1), _nadam_momentum(self, 2)
    mean = _average(slots["m"], gradient, self.beta_1) / (1 - product * following)
    correction = 1 - self.beta_2 ** (self.iterations + 1).to(product.dtype)
    square = _average(slots["v"], gradient.square(), self.beta_2) / correction
    ahead = (1 - now) * gradient / (1 - product) + following * mean
    variable.assign_sub(rate * ahead / (square.sqrt() + self.epsilon))


@torch.no_grad()
def _update_each(self: Any, grads: Sequence[Tensor], variables: Sequence[Any], rate: Any) -> None:
    if isinstance(self, optimizers.Nadam):
        self._u_product.assign(self._u_product.value * _nadam_momentum(self, 1))
    for gradient, variable in zip(grads, variables, strict=True):
        self.update_step(gradient, variable, keras.ops.cast(rate, variable.dtype))


# Keras runs its torch subclass in place of each class, but a user's subclass derives from the class itself.
for _fused, _formula in (
    (torch_adagrad.Adagrad, _adagrad),
    (torch_nadam.Nadam, _nadam),
    (torch_rmsprop.RMSprop, _rmsprop),
):
    _public = getattr(optimizers, _fused.__name__)
    _public.update_step = _formula
    _public._backend_update_step = _fused._backend_update_step = _update_each


@monkeypatch(optimizers.Nadam, "__init__")
def _init_nadam(init: Function, self: Any, *args: Any, schedule_decay: float = 0.004, **kwargs: Any) -> None:
    kwargs.pop("decay", None)  # Keras 2 overwrites it with `schedule_decay`, which leaves the learning rate alone.
    init(self, *args, **kwargs)
    self._schedule_decay = schedule_decay


@monkeypatch(keras.layers.Embedding, "_post_build")
def _mark_embeddings(post_build: Function, self: Any) -> None:
    post_build(self)
    for variable in self._trainable_variables[:1]:
        variable._is_embedding = True


def _has_sparse_gradient(variable: Any) -> bool:
    return getattr(variable, "_is_embedding", False) and variable.regularizer is None


@monkeypatch(SGDW, "_apply_weight_decay")
def _decay_dense_weights(decay: Function, self: Any, variables: Sequence[Any]) -> None:
    """Without momentum, TensorFlow's SGD applies a sparse gradient by a shortcut that skips the add-on's decay."""
    if decayed := [variable for variable in variables if self.momentum or not _has_sparse_gradient(variable)]:
        decay(self, decayed)


@monkeypatch(BaseOptimizer, "_backend_apply_gradients")
def _update_used_rows(apply: Function, self: Any, grads: Sequence[Tensor], variables: Sequence[Any]) -> None:
    """An embedding's gradient is sparse in TensorFlow, and these optimizers leave the rows that it lacks alone."""
    lazy = isinstance(self, (optimizers.Adadelta, optimizers.Adamax, optimizers.Ftrl))
    if isinstance(self, (optimizers.RMSprop, optimizers.SGD)):
        lazy = bool(self.momentum)
    kept = []
    with torch.no_grad():
        for gradient, variable in zip(grads, variables, strict=True) if lazy else ():
            if _has_sparse_gradient(variable):
                used = (gradient != 0).any(1, keepdim=True)
                kept += [(each, each.value.clone(), used) for each in (variable, *_slots(self, variable).values())]
        apply(self, grads, variables)
        for each, before, used in kept:
            each.assign(each.value.where(used, before))
