"""Arithmetic, comparisons and logic, element by element."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from treadle.onnx.registry import operator


def unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor) -> Tensor:
        return function(x)

    return apply


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def apply(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        return function(a, _align_to_axis(a, b, axis if broadcast else None))

    return apply


def _variadic(function: Callable[[Tensor, Tensor], Tensor], *, mean: bool = False) -> Callable[..., Tensor]:
    def apply(*terms: Tensor) -> Tensor:
        result = functools.reduce(function, terms)
        return result / len(terms) if mean else result

    return apply


def _align_to_axis(a: Tensor, b: Tensor, axis: int | None) -> Tensor:
    """Reshape `b` so that its first axis lines up with `axis` of `a`, as opset 6's broadcasting allows."""
    return b if axis is None else b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))


def _detach_zeros(x: Tensor) -> Tensor:
    """Block the gradient where `x` is 0. Otherwise a root's infinite slope gives NaN, as in the norm of all zeros."""
    return x.where(x != 0, x.detach())


def _add(a: Tensor, b: Tensor) -> Tensor:
    """Add. Under autocast, cast a float32 bias down so that an exported MatMul and Add stay 16-bit, like `F.linear`."""
    device = a.device.type
    if a.dtype != b.dtype and torch.is_autocast_enabled(device):
        x, bias = (a, b) if a.ndim > b.ndim else (b, a)
        if x.dtype == torch.get_autocast_dtype(device) and x.ndim > bias.ndim == 1 and len(bias) > 1:
            return x + bias.to(x.dtype)
    return a + b


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


for _name in ("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Exp", "Expm1", "Log"):
    operator(_name)(unary(getattr(torch, _name.lower())))
for _name in ("Log1p", "Neg", "Reciprocal", "Sin", "Sinh", "Tan"):
    operator(_name)(unary(getattr(torch, _name.lower())))
for _name in ("Ceil", "Floor", "IsNaN", "Round"):
    operator(_name, differentiable=False)(unary(getattr(torch, _name.lower())))
operator("Sqrt")(unary(lambda x: _detach_zeros(x).sqrt()))
operator("Erf")(unary(lambda x: x.erf().to(x.dtype)))
operator("Sign", differentiable=False)(unary(lambda x: x.where(x.isnan(), x.sign())))
operator("Not", "BitwiseNot", differentiable=False)(unary(torch.bitwise_not))

operator("Add")(_binary(_add))
operator("Sub")(_binary(torch.sub))
operator("Mul")(_binary(torch.mul))
operator("Div")(_binary(_divide))
operator("Equal", differentiable=False)(_binary(torch.eq))
operator("Greater", differentiable=False)(_binary(torch.gt))
operator("GreaterOrEqual", differentiable=False)(_binary(torch.ge))
operator("Less", differentiable=False)(_binary(torch.lt))
operator("LessOrEqual", differentiable=False)(_binary(torch.le))
operator("And", "BitwiseAnd", differentiable=False)(_binary(torch.bitwise_and))
operator("Or", "BitwiseOr", differentiable=False)(_binary(torch.bitwise_or))
operator("Xor", "BitwiseXor", differentiable=False)(_binary(torch.bitwise_xor))
operator("Sum")(_variadic(torch.add))
operator("Mean")(_variadic(torch.add, mean=True))
operator("Max")(_variadic(torch.maximum))
operator("Min")(_variadic(torch.minimum))


@operator("Pow")
def power(x: Tensor, exponent: Tensor | float, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    """A constant exponent arrives as a Python number, so torch computes a square with one multiplication."""
    if isinstance(exponent, Tensor):
        exponent = _align_to_axis(x, exponent, axis if broadcast else None)
    if not x.is_floating_point():
        # Use float64 for a float exponent, because torch would otherwise round the integer `x` to float32.
        return (x.double() if torch.result_type(x, exponent).is_floating_point else x).pow(exponent).to(x.dtype)
    if isinstance(exponent, Tensor):
        x = _detach_zeros(x).where(exponent < 1, x)
    elif 0 < exponent < 1:
        x = _detach_zeros(x)
    return x.pow(exponent).to(x.dtype)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    if fmod:
        return a.fmod(b)
    return a.remainder(b).copysign(b) if a.is_floating_point() else a.remainder(b)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        low, high = (b if b is None or isinstance(b, Tensor) else x.new_full((), b) for b in (min, max))
        return x.clamp(low, high)
    if (min, max) == (0, 6) and x.is_floating_point():
        return torch.nn.functional.relu6(x)  # As the exporter's own ReLU6, it has no gradient at exactly 0 or 6.
    # torch refuses a bound that the type cannot hold, as with opset 6's defaults in float16.
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    min, max = None if min is None or min < limits.min else min, None if max is None or max > limits.max else max
    return x if min is None and max is None else x.clamp(min, max)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@operator("IsInf", differentiable=False)
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@operator("BitShift", differentiable=False)
def shift(x: Tensor, by: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << by if direction == "LEFT" else x >> by


@operator("Cast")
def cast(x: Tensor, *, to: torch.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` are for 8-bit floats, which are refused at load."""
    return x.to(to)


@operator("BitCast", differentiable=False)
def reinterpret(x: Tensor, *, to: torch.dtype) -> Tensor:
    return x.view(to)
