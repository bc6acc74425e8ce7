"""Keras 2's names and order of weights, for user code. Keras, torch and treadle still see Keras 3's."""

import re
from typing import Any

import keras
from keras.src.backend.common.variables import Variable

from treadle.compat.patching import Function, monkeypatch, patch_for_scripts
from treadle.errors import DimensionError

_SEQUENTIAL_NAMES: set[str] = set()


@monkeypatch(keras.Sequential, "__init__")
def _note_name(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    _SEQUENTIAL_NAMES.add(self.name)


def _scoped_name(variable: Any) -> str:
    """Return a name like `dense/kernel:0`, by which scripts choose the weights to decay or freeze."""
    *scopes, name = variable.path.split("/")
    name = re.sub(r"^variable(_\d+)?$", "Variable", name)
    return "/".join([*(scope for scope in scopes if scope not in _SEQUENTIAL_NAMES), f"{name}:0"])


def _ordered_weights(layer: Any) -> list[Any]:
    """A model's own weights come after its layers'. Any other layer has all its trainable weights first."""
    own = [*layer._trainable_variables, *layer._non_trainable_variables]
    inner = [weight for child in layer._layers for weight in _ordered_weights(child)]
    if isinstance(layer, keras.Model):
        weights = inner + own
    else:
        weights = sorted(own + inner, key=lambda weight: layer.trainable and not weight.trainable)
    return list({id(weight): weight for weight in weights}.values())


def _weights_where(*, trainable: bool) -> Function:
    return lambda layer: [w for w in _ordered_weights(layer) if bool(layer.trainable and w.trainable) == trainable]


@monkeypatch(keras.Layer, "get_weights")
def _get_weights(_: Function, self: Any) -> list[Any]:
    return [weight.numpy() for weight in _ordered_weights(self)]


@monkeypatch(keras.Layer, "set_weights")
def _set_weights(set_weights: Function, self: Any, weights: Any) -> None:
    ordered = _ordered_weights(self)
    if len(weights) != len(ordered):
        raise DimensionError(f"{self.name} was given {len(weights)} weights, but has {len(ordered)}")
    values = dict(zip(map(id, ordered), weights, strict=True))
    set_weights(self, [values[id(weight)] for weight in self.weights])


patch_for_scripts(Variable, "name", _scoped_name)
for _kind in ("weights", "variables"):  # Keras 2 has no seed generators, whose states are Keras 3's other variables.
    patch_for_scripts(keras.Layer, _kind, _ordered_weights)
    patch_for_scripts(keras.Layer, f"trainable_{_kind}", _weights_where(trainable=True))
    patch_for_scripts(keras.Layer, f"non_trainable_{_kind}", _weights_where(trainable=False))
