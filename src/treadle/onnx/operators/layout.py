"""Operators that reshape, concatenate, slice and pad."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.onnx.registry import operator


@operator("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if any(x.shape[axis] != 1 for axis in axes or ()):
        raise ValueError(f"it removes the axes {axes}, which must have a size of 1")
    return x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted([range(x.ndim + len(axes))[axis] for axis in axes]):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@operator("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@operator("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@operator("Split")
def split(
    x: Tensor, split: list[int] | None = None, *, axis: int, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    length, parts = x.shape[axis], num_outputs or outputs
    size = -(-length // parts)
    return tuple(x.split(split or [max(0, min(size, length - size * part)) for part in range(parts)], axis))


@operator("Slice")
def slice_axes(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    per_axis = zip(starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True)
    for start, end, axis, step in per_axis:
        length = x.shape[axis]
        # Unlike Python, ONNX starts a backward slice at the first element if `start` lies before that.
        chosen = range(length)[max(start, -length) : end : step]
        forward = chosen if step > 0 else chosen[::-1]
        bounds = (forward[0], forward[-1] + 1, min(abs(step), length)) if chosen else (0, 0, 1)
        x = torch.ops.aten.slice(x, axis, *bounds)
        x = x if step > 0 else x.flip(axis)
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: Tensor | float | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    sides = [(0, 0)] * x.ndim
    for axis, *side in zip(axes or range(x.ndim), pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True):
        sides[axis] = side[0], side[1]
    grown, cropped = ([pick(amount, 0) for side in reversed(sides) for amount in side] for pick in (max, min))
    if mode == "constant":
        if isinstance(value, Tensor):
            inside = F.pad(torch.ones_like(x, dtype=torch.bool), grown)
            x = F.pad(x, grown).where(inside, value.reshape(()) if value.numel() else 0).to(x.dtype)
        else:
            x = F.pad(x, grown, value=value or 0)
        return F.pad(x, cropped) if any(cropped) else x
    x = F.pad(x, cropped) if any(cropped) else x
    for axis, (before, after) in enumerate(sides):
        if before > 0 or after > 0:
            length = x.shape[axis]
            indices = torch.arange(-max(before, 0), length + max(after, 0), device=x.device)
            if mode == "reflect":
                indices = length - 1 - (indices % max(2 * length - 2, 1) - (length - 1)).abs()
            x = x.index_select(axis, indices % length if mode == "wrap" else indices.clamp(0, length - 1))
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    """`F.pixel_unshuffle` is avoided because it returns the wrong shape for an empty tensor."""
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute(0, *((3, 5, 1) if mode == "DCR" else (1, 3, 5)), 2, 4).flatten(1, 3)


@operator("Trilu")
def triangle(x: Tensor, k: int | None = None, *, upper: int) -> Tensor:
    return x.triu(k or 0) if upper else x.tril(k or 0)
