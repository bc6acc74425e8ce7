"""How a plan's precision and Keras's dtype policies go together."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import torch

from treadle.engine.core import HALF_DTYPES
from treadle.engine.plan import PRECISIONS, Plan
from treadle.errors import InputError


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def agree(model: keras.Model, plan: Plan) -> Plan:
    """Return the plan to run a built model by, after casting a float32 model to the plan's weight type.

    The default precision leaves the choice to the model's own policies.
    """
    compute, weights = PRECISIONS[plan.precision]
    layers = model._flatten_layers()
    policies = {layer.compute_dtype for layer in layers if keras.backend.is_float_dtype(layer.compute_dtype)}
    if plan.precision == "32.32":
        return replace(plan, precision="64.64") if any(v.dtype == "float64" for v in model.weights) else plan
    if other := policies - {"float32", compute}:
        raise InputError(
            f"precision={plan.precision!r} computes in {compute}, but the model's dtype policy in {min(other)}; "
            "leave out one of the two"
        )
    if weights != "float32" and not any(variable.dtype == weights for variable in model.weights):
        _cast_model(model, weights)
    return plan


def check_weights(variables: Mapping[str, Any], dtype: torch.dtype) -> None:
    """16-bit weights may stand beside float32 ones. Nothing else mixes."""
    found = {name: variable.value.dtype for name, variable in variables.items() if variable.value.is_floating_point()}
    for name, own in found.items():
        if (own == torch.float64) != (dtype == torch.float64) or (dtype.itemsize == 2 and dtype not in found.values()):
            raise InputError(
                f"{name} is {name_of(own)}, but the plan's weights are {dtype}; "
                "build the model under the matching Keras dtype policy"
            )


def widen_statistics(layers: Iterable[Any]) -> None:
    """In 16 bits a moving mean stalls short of its target, and a moving variance overflows."""
    for layer in layers:
        if isinstance(layer, keras.layers.BatchNormalization) and layer.built:
            for variable in (layer.moving_mean, layer.moving_variance):
                if variable.value.dtype in HALF_DTYPES:
                    cast_variable(variable, "float32")


def cast_variable(variable: Any, dtype: str) -> None:
    variable._value.data = variable._value.data.to(getattr(torch, dtype))
    variable._dtype = dtype


@contextmanager
def allowing(dtype: torch.dtype) -> Iterator[None]:
    """By default Keras's operations narrow float64 to float32."""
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
