"""Convolutions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.onnx.operators.windows import AutoPad, Window, padded, torch_kernel
from treadle.onnx.registry import operator


def _channels_last(x: Tensor) -> Tensor:
    """The layout in which 2-D kernels are fastest, and which the operators after them keep."""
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
    # torch pads both ends alike, and without a copy. That will do wherever it gives the same windows.
    alike = Window(window.kernel, window.strides, window.dilations, window.before, window.before)
    padding, x = window.before, _channels_last(x)
    if alike.counts(x.shape[2:]) != window.counts(x.shape[2:]):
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
    full = [
        (n - 1) * step + span + e for n, step, span, e in zip(sizes, window.strides, window.spans, extras, strict=True)
    ]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (output_shape or [n * step for n, step in zip(sizes, window.strides, strict=True)])[-len(sizes) :]
        window = window.shared([max(0, have - want) for have, want in zip(full, wanted, strict=True)], auto_pad)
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
    """Samples the input at each tap's moved place, and then mixes the taps with a 1 x 1 convolution."""
    if x.ndim != 4:
        raise ValueError("it is supported in 2-D only")
    window, (samples, channels, *sizes) = Window.of(x.shape[2:], weight.shape[2:], strides, dilations, pads), x.shape
    counts, taps = window.counts(sizes), math.prod(window.kernel)
    places = _places(window, counts, x.device) - torch.tensor(window.before, device=x.device)
    # 16 bits cannot tell the places in a large image apart.
    wide = torch.promote_types(x.dtype, torch.float32)
    moved = places + offset.to(wide).reshape(samples * offset_group, taps, 2, -1).mT
    grid = ((2 * moved + 1) / torch.tensor(sizes, device=x.device) - 1).flip(-1)
    sampled = F.grid_sample(x.to(wide).reshape(samples * offset_group, -1, *sizes), grid, align_corners=False)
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
    whole = [sum(parts) for parts in zip(sizes, window.before, window.after, strict=True)]
    steps = torch.tensor([math.prod(whole[axis + 1 :]) for axis in range(len(whole))], device=columns.device)
    places = (_places(window, window.counts(sizes), columns.device) * steps).sum(-1).reshape(-1)
    values = columns.reshape(len(columns), -1, len(places))
    image = values.new_zeros(*values.shape[:2], math.prod(whole)).index_add(2, places, values).unflatten(2, whole)
    return padded(image, [-before for before in window.before], [-after for after in window.after])


def _places(window: Window, counts: list[int], device: torch.device) -> Tensor:
    """Return where each tap of each window lies in the padded input, as [taps, windows, axes]."""

    def lattice(lengths: list[int], steps: list[int]) -> Tensor:
        axes = [torch.arange(length, device=device) * step for length, step in zip(lengths, steps, strict=True)]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(lengths))

    return lattice(window.kernel, window.dilations)[:, None] + lattice(counts, window.strides)
