"""Reconciles a plan's precision with a Keras model's dtype policies."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import torch
from keras.src.optimizers.base_optimizer import BaseOptimizer

from treadle.engine.core import HALF_DTYPES
from treadle.engine.plan import PRECISIONS, Plan
from treadle.errors import InputError

_SAVED = "_saved_value"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def apply_plan_precision(model: keras.Model, plan: Plan) -> Plan:
    """Cast a built float32 model to the plan's weight dtype, and return the plan to run it with.

    With the default precision, the model's dtype policies decide, so a float64 model gets a float64 plan.
    """
    compute, weights = PRECISIONS[plan.precision]
    layers = model._flatten_layers()
    policies = {layer.compute_dtype for layer in layers if keras.backend.is_float_dtype(layer.compute_dtype)}
    if plan.precision == "32.32":
        return replace(plan, precision="64.64") if any(v.dtype == "float64" for v in model.weights) else plan
    if other := policies - {"float32", compute}:
        raise InputError(
            f"precision={plan.precision!r} computes in {compute}, but the model's dtype policy uses {min(other)}; "
            "remove either the precision or the policy"
        )
    if weights != "float32" and not any(variable.dtype == weights for variable in model.weights):
        _cast_model(model, weights)
    return plan


def check_weights(variables: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Raise unless the weights match the plan's `dtype`. Only 16-bit and float32 weights may be mixed."""
    dtypes = {name: variable.value.dtype for name, variable in variables.items() if variable.value.is_floating_point()}
    lacks_half = dtype.itemsize == 2 and dtype not in dtypes.values()
    for name, actual in dtypes.items():
        if (actual == torch.float64) != (dtype == torch.float64) or lacks_half:
            raise InputError(
                f"{name} is {dtype_name(actual)}, but the plan's weights are {dtype}; "
                "build the model under the matching Keras dtype policy"
            )


def upcast_moving_statistics(layers: Iterable[Any]) -> None:
    """Cast batch-norm statistics to float32, because in 16 bits small updates round away and the variance overflows."""
    for layer in layers:
        if isinstance(layer, keras.layers.BatchNormalization) and layer.built:
            for variable in (layer.moving_mean, layer.moving_variance):
                if variable.value.dtype in HALF_DTYPES:
                    cast_variable(variable, "float32")


def cast_variable(variable: Any, dtype: str) -> None:
    """Cast in place. A 16-bit variable that still has the value it was loaded with regains its saved precision."""
    value, saved = variable._value.data, vars(variable).pop(_SAVED, None)
    if saved is not None and torch.equal(saved.to(value), value):
        value = saved.to(value.device)
    variable._value.data = value.to(getattr(torch, dtype))
    variable._dtype = dtype


def upcast_optimizer_state(optimizer: Any) -> None:
    """Cast 16-bit state to float32. Raise if the optimizer has taken steps, and its state is known only in 16 bits."""
    half = [variable for variable in optimizer.variables if variable.value.dtype in HALF_DTYPES]
    stepped = getattr(optimizer, "inner_optimizer", optimizer)._iterations.value > 0
    if stepped and not all(_SAVED in vars(variable) for variable in half):
        raise InputError(
            "the optimizer's state is 16-bit, which loses small moments and makes the next updates jump; "
            "import treadle.keras before loading a .keras or .weights.h5 file, or compile with a new optimizer"
        )
    for variable in half:
        cast_variable(variable, "float32")


def _keep_saved_values(cls: Any, variables_of: Callable[[Any], list[Any]]) -> None:
    """Have `cls` note the values that it loads into 16-bit variables, for `cast_variable`. It loads as before.

    The engine keeps these variables in float32 and Keras saves them so, but Keras rebuilds them in the weights' dtype.
    """
    load = cls.load_own_variables

    @functools.wraps(load)
    def load_own_variables(self: Any, store: Any) -> None:
        load(self, store)
        variables = variables_of(self)
        for index, variable in enumerate(variables if len(store.keys()) == len(variables) else ()):
            if variable._value.dtype in HALF_DTYPES:
                vars(variable)[_SAVED] = torch.from_numpy(np.array(store[str(index)], np.float32))

    cls.load_own_variables = load_own_variables


_keep_saved_values(BaseOptimizer, lambda optimizer: optimizer.variables)
_keep_saved_values(
    keras.layers.BatchNormalization, lambda layer: layer._trainable_variables + layer._non_trainable_variables
)


@contextmanager
def float64_mode(dtype: torch.dtype) -> Iterator[None]:
    """If `dtype` is float64, enable Keras's x64 mode. By default its operations cast float64 to float32."""
    if dtype != torch.float64:
        yield
        return
    before = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    try:
        yield
    finally:
        keras.config.set_x64_mode(before)


def _cast_model(model: keras.Model, dtype: str) -> None:
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.InputLayer):
            if layer.dtype == "float32":
                layer._dtype = layer._input_tensor._dtype = dtype
        elif layer.variable_dtype == "float32":
            layer.dtype_policy = dtype
    for variable in model.weights:
        if variable.dtype == "float32":
            cast_variable(variable, dtype)
