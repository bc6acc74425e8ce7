"""Activations and dropout. Activations that are missing here run through ONNX's function definitions."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.onnx.operators.arithmetic import unary
from treadle.onnx.registry import operator

for _name in ("HardSwish", "Mish", "Relu", "Softplus", "Softsign"):
    operator(_name)(unary(getattr(F, _name.lower())))
operator("Sigmoid")(unary(torch.sigmoid))
operator("Tanh")(unary(torch.tanh))


def _with_alpha(function: Callable[[Tensor, float], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, alpha: float) -> Tensor:
        return function(x, alpha)

    return apply


operator("LeakyRelu")(_with_alpha(F.leaky_relu))
operator("Elu")(_with_alpha(F.elu))
operator("Celu")(_with_alpha(F.celu))
operator("Swish")(_with_alpha(lambda x, alpha: F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)))
operator("ThresholdedRelu")(_with_alpha(lambda x, alpha: F.threshold(x, alpha, 0)))


@operator("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return torch.ops.aten.elu(x, alpha, gamma)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@operator("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * slope.to(x.dtype))


@operator("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    return prelu(x, slope.reshape(-1, *[1] * (x.ndim - 2)) if slope.ndim == 1 else slope)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1) if x.numel() else x


def _along_axis(name: str, function: Callable[[Tensor, int], Tensor], *, differentiable: bool = True) -> None:
    @operator(name, since=13, differentiable=differentiable)
    def along(x: Tensor, *, axis: int) -> Tensor:
        return function(x, axis)

    @operator(name, differentiable=differentiable)
    def from_axis_on(x: Tensor, *, axis: int) -> Tensor:
        return function(x.flatten(axis), -1).reshape(x.shape)


_along_axis("Softmax", torch.softmax)
_along_axis("LogSoftmax", torch.log_softmax)
_along_axis("Hardmax", _hardmax, differentiable=False)


@operator("Dropout", since=10, random=True)
def dropout(
    x: Tensor,
    ratio: float | None = None,
    training_mode: Tensor | bool | None = None,
    *,
    seed: int | None = None,
    training: bool | None,
    outputs: int,
) -> tuple[Tensor, Tensor | None]:
    """Dropout. The module's train or eval mode overrides a constant `training_mode`, but not one known at run time."""
    ratio = 0.5 if ratio is None else ratio
    if isinstance(training_mode, Tensor):
        dropped, kept = torch.native_dropout(x, ratio, True)
        return dropped.where(training_mode, x), kept | ~training_mode
    if ratio and (training_mode if training is None else training):
        return torch.native_dropout(x, ratio, True)
    return x, torch.ones_like(x, dtype=torch.bool) if outputs > 1 else None


@operator("Dropout", random=True)
def dropout_with_float_mask(
    x: Tensor, *, ratio: float, is_test: int = 1, training: bool | None, outputs: int
) -> tuple[Tensor, Tensor | None]:
    """Dropout for old opsets. As in other runtimes, `is_test` is ignored, because its default means training mode."""
    dropped, kept = dropout(x, ratio, training=training, outputs=outputs)
    return dropped, None if kept is None else kept.to(x.dtype)
