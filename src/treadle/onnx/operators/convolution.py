"""Convolutions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.engine.core import constant
from treadle.onnx.operators.windows import AutoPad, Window, padded, torch_kernel
from treadle.onnx.registry import operator


def _channels_last(x: Tensor) -> Tensor:
    """Convert a 4-D tensor to channels_last, in which convolutions are fastest. Later operators keep that layout."""
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if x.ndim == 4 else x


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    window = Window.of(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    # torch's own padding is symmetric and needs no copy, so use it whenever it gives the same windows.
    symmetric = Window(window.kernel, window.strides, window.dilations, window.before, window.before)
    padding, x = window.before, _channels_last(x)
    if symmetric.output_sizes(x.shape[2:]) != window.output_sizes(x.shape[2:]):
        padding, x = [0] * len(padding), padded(x, window.before, window.after)
    return torch_kernel("conv", x)(x, weight, bias, window.strides, padding, window.dilations, group)


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
) -> Tensor:
    sizes = x.shape[2:]
    window = Window.of(sizes, weight.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads)
    extras = output_padding or [0] * len(sizes)
    per_axis = zip(sizes, window.strides, window.spans, extras, strict=True)
    full = [(n - 1) * step + span + extra for n, step, span, extra in per_axis]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (output_shape or [n * step for n, step in zip(sizes, window.strides, strict=True)])[-len(sizes) :]
        window = window.with_padding([max(0, have - want) for have, want in zip(full, wanted, strict=True)], auto_pad)
        if output_shape:
            extras = [e + max(0, want - have) for e, have, want in zip(extras, full, wanted, strict=True)]
    kernel, x = torch_kernel("conv_transpose", x), _channels_last(x)
    if window.before == window.after and all(e < step for e, step in zip(extras, window.strides, strict=True)):
        return kernel(x, weight, bias, window.strides, window.before, extras, group, window.dilations)
    result = kernel(x, weight, None, window.strides, 0, 0, group, window.dilations)
    ends = [extra - after for extra, after in zip(extras, window.after, strict=True)]
    result = padded(result, [-before for before in window.before], ends)
    return result if bias is None else result + bias.to(result.dtype).reshape(-1, *[1] * len(sizes))


@operator("DeformConv")
def convolve_deformed(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    """Sample the input at each kernel tap's offset position, then combine the taps with a 1 x 1 convolution."""
    if x.ndim != 4:
        raise ValueError("it is supported in 2-D only")
    window, (samples, channels, *sizes) = Window.of(x.shape[2:], weight.shape[2:], strides, dilations, pads), x.shape
    counts, taps = window.output_sizes(sizes), math.prod(window.kernel)
    positions = _tap_positions(window, counts, x.device) - constant(window.before, x, torch.int64)
    # 16-bit floats cannot represent the pixel positions of a large image.
    dtype = torch.promote_types(x.dtype, torch.float32)
    shifted = positions + offset.to(dtype).reshape(samples * offset_group, taps, 2, -1).mT
    grid = ((2 * shifted + 1) / constant(sizes, x, torch.int64) - 1).flip(-1)
    sampled = F.grid_sample(x.to(dtype).reshape(samples * offset_group, -1, *sizes), grid, align_corners=False)
    sampled = sampled if mask is None else sampled * mask.reshape(samples * offset_group, 1, taps, -1)
    columns = sampled.reshape(samples, channels * taps, *counts).to(x.dtype)
    return F.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=group)


@operator("Col2Im")
def columns_to_image(
    columns: Tensor,
    sizes: list[int],
    block: list[int],
    *,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    window = Window.of(sizes, block, strides, dilations, pads)
    outer = [sum(parts) for parts in zip(sizes, window.before, window.after, strict=True)]
    steps = constant([math.prod(outer[axis + 1 :]) for axis in range(len(outer))], columns, torch.int64)
    positions = (_tap_positions(window, window.output_sizes(sizes), columns.device) * steps).sum(-1).reshape(-1)
    values = columns.reshape(len(columns), -1, len(positions))
    image = values.new_zeros(*values.shape[:2], math.prod(outer)).index_add(2, positions, values).unflatten(2, outer)
    return padded(image, [-before for before in window.before], [-after for after in window.after])


def _tap_positions(window: Window, counts: list[int], device: torch.device) -> Tensor:
    """Return where each tap of each window lies in the padded input, as [taps, windows, axes]."""

    def grid(lengths: list[int], steps: list[int]) -> Tensor:
        axes = [torch.arange(length, device=device) * step for length, step in zip(lengths, steps, strict=True)]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(lengths))

    return grid(window.kernel, window.dilations)[:, None] + grid(counts, window.strides)
