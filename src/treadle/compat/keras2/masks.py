"""Keras 2.6's masks: merging keeps the steps that all inputs have, and fewer layers read a mask than in Keras 3."""

import functools
from typing import Any

from keras import layers, ops
from keras.src.layers.merging.base_merge import Merge

from treadle.compat.patching import Function, monkeypatch


def _unmasked(x: Any) -> Any:
    return x.view_as(x) if hasattr(x, "_keras_mask") else x


@monkeypatch(Merge, "compute_mask")
def _intersect_masks(_: Function, self: Any, inputs: Any, mask: Any = None) -> Any:
    masks = [each for each in mask or () if each is not None]
    return functools.reduce(ops.logical_and, masks) if masks else None


@monkeypatch(layers.Concatenate, "compute_mask")
def _concatenate_masks(compute: Function, self: Any, inputs: Any, mask: Any = None) -> Any:
    """Keras 3 keeps a step if any of its features is unmasked, and Keras 2 if all are: the same rule on negations."""
    if all(each is None for each in mask or ()):
        return None
    pairs = zip(inputs, mask, strict=True)
    hidden = [ops.zeros_like(x, "bool") if each is None else ops.logical_not(each) for x, each in pairs]
    return ops.logical_not(compute(self, inputs, hidden))


@monkeypatch(layers.Maximum, "_merge_function")
@monkeypatch(layers.Minimum, "_merge_function")
@monkeypatch(layers.Multiply, "_merge_function")
def _merge_masked_steps_too(merge: Function, self: Any, inputs: Any) -> Any:
    return merge(self, [_unmasked(x) for x in inputs])


@monkeypatch(layers.MultiHeadAttention, "call")
def _attend_to_masked_steps_too(call: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Only `attention_mask` counts. Keras fills in the other masks from the inputs."""
    named = {name: _unmasked(x) for name, x in kwargs.items() if name not in ("query_mask", "value_mask", "key_mask")}
    return call(self, *map(_unmasked, args), **named)


layers.MultiHeadAttention.compute_mask = lambda self, inputs, previous_mask: None
