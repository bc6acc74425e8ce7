"""`tf.nn`: activations and losses. Convolutions and the like come from Keras's layers."""

from collections.abc import Callable
from typing import Any

import keras
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.compat.ops.random import uniform
from treadle.compat.ops.symbolic import Function, op
from treadle.compat.tensors import convert, convert_pair, int_list
from treadle.errors import InputError

KERAS_ACTIVATIONS: dict[Function, Function] = {}
"""Maps each `tf.nn` activation to Keras's, which a layer uses instead so that it can be lowered and saved as usual."""
SAVED_AS: dict[Function, Function] = {}
"""The same for the activations that a layer must keep, and that become Keras's only in its config."""


def _activation(*paths: str, kept: bool = False) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        operation = op(*paths)(function)
        (SAVED_AS if kept else KERAS_ACTIVATIONS)[operation] = getattr(keras.activations, operation.__name__)
        return operation

    return declare


def _as_operation(probabilities: Any) -> Tensor:
    """Mark the result of a `tf` function, which a loss with `from_logits=True` takes as logits, unlike Keras's."""
    probabilities._from_operation = True
    return probabilities


def _on_features(function: Function) -> Function:
    return lambda features: function(convert(features))


for _name in ("elu", "relu", "relu6", "selu", "softsign"):
    _activation(f"nn.{_name}")(_on_features(getattr(F, _name)))
_activation("nn.silu", "nn.swish")(_on_features(F.silu))
_activation("math.softplus", "nn.softplus")(_on_features(F.softplus))
_activation("math.sigmoid", "nn.sigmoid", "sigmoid", kept=True)(
    lambda x: _as_operation(keras.activations.sigmoid(convert(x)))
)
_activation("math.tanh", "nn.tanh", "tanh")(lambda x: convert(x).tanh())


@_activation("nn.leaky_relu")
def leaky_relu(features: Any, alpha: float = 0.2) -> Tensor:
    return F.leaky_relu(convert(features), alpha)


@_activation("nn.gelu")
def gelu(features: Any, approximate: bool = False) -> Tensor:
    return F.gelu(convert(features), approximate="tanh" if approximate else "none")


@_activation("nn.softmax", "math.softmax", kept=True)
def softmax(logits: Any, axis: int | None = None) -> Tensor:
    return _as_operation(keras.activations.softmax(convert(logits), -1 if axis is None else axis))


@_activation("nn.log_softmax", "math.log_softmax")
def log_softmax(logits: Any, axis: int | None = None) -> Tensor:
    return convert(logits).log_softmax(-1 if axis is None else axis)


@op("nn.bias_add")
def bias_add(value: Any, bias: Any) -> Tensor:
    return torch.add(*convert_pair(value, bias))


@op("nn.dropout")
def dropout(x: Any, rate: float, noise_shape: Any = None, seed: int | None = None) -> Tensor:
    x, rate = convert(x), float(rate)
    if not 0 <= rate < 1:
        raise InputError(f"dropout has rate={rate}; use at least 0 and less than 1")
    return (
        x * (1 / (1 - rate)) * (uniform(x.shape if noise_shape is None else noise_shape, 0, 1, x.dtype, seed) >= rate)
    )


@op("nn.moments")
def moments(x: Any, axes: Any, *, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(convert(x), int_list(axes), correction=0, keepdim=keepdims)
    return mean, variance


@op("nn.l2_loss")
def l2_loss(t: Any) -> Tensor:
    return convert(t).square().sum() / 2


@op("nn.softmax_cross_entropy_with_logits")
def softmax_cross_entropy_with_logits(labels: Any, logits: Any, axis: int = -1) -> Tensor:
    logits = convert(logits)
    return -(convert(labels, logits.dtype) * logits.log_softmax(axis)).sum(axis)


@op("nn.sparse_softmax_cross_entropy_with_logits")
def sparse_softmax_cross_entropy_with_logits(labels: Any, logits: Any) -> Tensor:
    return -convert(logits).log_softmax(-1).gather(-1, convert(labels, "int64").unsqueeze(-1)).squeeze(-1)


@op("nn.sigmoid_cross_entropy_with_logits")
def sigmoid_cross_entropy_with_logits(labels: Any, logits: Any) -> Tensor:
    logits = convert(logits)
    return F.binary_cross_entropy_with_logits(logits, convert(labels, logits.dtype), reduction="none")


@op("nn.compute_average_loss")
def compute_average_loss(per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None) -> Tensor:
    losses, weights = convert_pair(per_example_loss, 1 if sample_weight is None else sample_weight)
    return (losses * weights).sum() / (len(losses) if global_batch_size is None else int(global_batch_size))


@op("math.in_top_k", "nn.in_top_k")
def in_top_k(targets: Any, predictions: Any, k: int) -> Tensor:
    scores = convert(predictions)
    target_score = scores.gather(-1, convert(targets, "int64").unsqueeze(-1))
    return ((scores > target_score).sum(-1) < k) & scores.isfinite().all(-1)
