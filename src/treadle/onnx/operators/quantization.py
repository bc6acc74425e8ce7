"""Integer arithmetic. No gradient passes, so only the float layers after it train.

Products are taken in float64, which holds them exactly and has kernels on every device.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.onnx.operators.convolution import convolve
from treadle.onnx.operators.windows import AutoPad
from treadle.onnx.registry import operator


def _spread(setting: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Line up a scale or zero point that is for the whole of `x`, for each slice along `axis`, or for each block."""
    if block_size:
        return setting.index_select(axis, torch.arange(x.shape[axis], device=x.device) // block_size)
    if setting.numel() == 1:
        return setting.reshape(())
    return setting.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if setting.ndim == 1 else setting


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.double() if zero is None else x.double() - _spread(zero, x, axis, block_size).double()


def _to_integers(steps: Tensor, zero: Tensor | int, dtype: torch.dtype) -> Tensor:
    return (steps.round().double() + zero).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@operator("QuantizeLinear", differentiable=False)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
    precision: torch.dtype | None = None,
    saturate: int = 1,
) -> Tensor:
    """`saturate` is for 8-bit floats, which are refused at load."""
    steps = x.to(precision or scale.dtype) / _spread(scale, x, axis, block_size).to(precision or scale.dtype)
    if zero is None:
        return _to_integers(steps, 0, output_dtype or torch.uint8)
    return _to_integers(steps, _spread(zero, x, axis, block_size).double(), zero.dtype)


@operator("DequantizeLinear", differentiable=False)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    return (_centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)).to(output_dtype or scale.dtype)


@operator("MatMulInteger", differentiable=False)
def matmul_integers(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).int()


@operator("QLinearMatMul", differentiable=False)
def matmul_quantized(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / scale.reshape(())
    return _to_integers(matmul_integers(a, b, a_zero, b_zero) * factor.double(), zero.reshape(()), zero.dtype)


@operator("ConvInteger", differentiable=False)
def convolve_integers(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    window: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads}
    return convolve(_centred(x, x_zero, 1), _centred(w, w_zero, 0), auto_pad=auto_pad, group=group, **window).int()


@operator("QLinearConv", differentiable=False)
def convolve_quantized(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    window: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads}
    sums = convolve_integers(x, w, x_zero, w_zero, auto_pad=auto_pad, group=group, **window)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    factor = x_scale.reshape(()) * _spread(w_scale, sums, 1) / scale.reshape(())
    return _to_integers(sums * factor.double(), zero.reshape(()), zero.dtype)
