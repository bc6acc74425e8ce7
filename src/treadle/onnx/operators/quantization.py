"""Quantized operators. They have no gradient, so only the float layers after them train.

Products are computed in float64, which holds them exactly and has kernels on every device.
"""

import torch
from torch import Tensor

from treadle.onnx.operators.convolution import convolve
from treadle.onnx.operators.windows import AutoPad
from treadle.onnx.registry import operator


def _broadcast_param(param: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shape a per-tensor, per-axis or per-block scale or zero point so that it broadcasts against `x`."""
    if block_size:
        return param.index_select(axis, torch.arange(x.shape[axis], device=x.device) // block_size)
    if param.numel() == 1:
        return param.reshape(())
    return param.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if param.ndim == 1 else param


def _subtract_zero_point(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.double() if zero is None else x.double() - _broadcast_param(zero, x, axis, block_size).double()


def _to_integers(scaled: Tensor, zero: Tensor | int, dtype: torch.dtype) -> Tensor:
    return (scaled.round().double() + zero).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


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
    scaled = x.to(precision or scale.dtype) / _broadcast_param(scale, x, axis, block_size).to(precision or scale.dtype)
    if zero is None:
        return _to_integers(scaled, 0, output_dtype or torch.uint8)
    return _to_integers(scaled, _broadcast_param(zero, x, axis, block_size).double(), zero.dtype)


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
    values = _subtract_zero_point(x, zero, axis, block_size) * _broadcast_param(scale, x, axis, block_size)
    return values.to(output_dtype or scale.dtype)


@operator("MatMulInteger", differentiable=False)
def matmul_integers(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (_subtract_zero_point(a, a_zero, -2) @ _subtract_zero_point(b, b_zero, -1)).int()


@operator("QLinearMatMul", differentiable=False)
def matmul_quantized(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = _broadcast_param(a_scale, a, -2) * _broadcast_param(b_scale, b, -1) / scale.reshape(())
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
    x, w = _subtract_zero_point(x, x_zero, 1), _subtract_zero_point(w, w_zero, 0)
    return convolve(x, w, auto_pad=auto_pad, group=group, strides=strides, dilations=dilations, pads=pads).int()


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
    x, w = _subtract_zero_point(x, x_zero, 1), _subtract_zero_point(w, w_zero, 0)
    sums = convolve(x, w, auto_pad=auto_pad, group=group, strides=strides, dilations=dilations, pads=pads).int()
    sums = sums if bias is None else sums + _broadcast_param(bias, sums, 1)
    factor = x_scale.reshape(()) * _broadcast_param(w_scale, sums, 1) / scale.reshape(())
    return _to_integers(sums * factor.double(), zero.reshape(()), zero.dtype)
