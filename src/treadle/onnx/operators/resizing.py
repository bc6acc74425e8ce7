"""Resize and Upsample. Where `F.interpolate` does not match, each axis is filtered with taps computed in NumPy."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.engine.core import constant
from treadle.onnx.registry import operator

_Mode = Literal["nearest", "linear", "cubic"]
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


@dataclass(frozen=True)
class _AxisResize:
    old: int
    new: int
    scale: float
    start: float = 0
    end: float = 1

    def sources(self, transform: _Transform) -> np.ndarray:
        """Return each output pixel's input coordinate, in float32 so that near ties round as in other runtimes."""
        indices, scale, last = np.arange(self.new, dtype=np.float32), np.float32(self.scale), self.old - 1
        centred = (indices + 0.5) / scale - 0.5
        match transform:
            case "asymmetric":
                return indices / scale
            case "tf_half_pixel_for_nn":
                return (indices + 0.5) / scale
            case "pytorch_half_pixel":
                return centred if self.new > 1 else indices
            case "half_pixel_symmetric":
                return centred + self.old / 2 * (1 - self.new / (scale * self.old))
            case "align_corners":
                return indices * last / max(self.new - 1, 1)
            case "tf_crop_and_resize" if self.new > 1:
                return self.start * last + indices * (self.end - self.start) * last / (self.new - 1)
            case "tf_crop_and_resize":
                return indices + (self.start + self.end) / 2 * last
        return centred


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    mode: _Mode,
    coordinate_transformation_mode: _Transform,
    nearest_mode: _Rounding,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    transform, cropping = coordinate_transformation_mode, coordinate_transformation_mode == "tf_crop_and_resize"
    chosen = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    old = [x.shape[axis] for axis in chosen]
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(old)
            sizes = [math.floor(scales[0] * size + 0.5) for size in old]
    elif scales:
        sizes = [int(np.float32(scale) * size) for scale, size in zip(scales, old, strict=True)]
    else:
        raise ValueError("it needs scales or sizes")
    bounds = [roi[: len(old)], roi[len(old) :]] if roi and cropping else []
    plans = dict(zip(chosen, map(_AxisResize, old, sizes, scales, *bounds), strict=True))
    plans = {axis: plan for axis, plan in plans.items() if plan != _AxisResize(plan.old, plan.old, 1)}

    result = x if x.is_floating_point() or mode == "nearest" else x.float()
    if x.is_floating_point() and not antialias and _can_interpolate(x, plans, mode, transform, nearest_mode):
        shape = [plans[axis].new if axis in plans else x.shape[axis] for axis in (2, 3)]
        if mode == "nearest":
            return F.interpolate(x, shape)
        return F.interpolate(x, shape, mode="bilinear", align_corners=transform == "align_corners")
    for axis, plan in plans.items():
        sources = plan.sources(transform).astype(np.float64)
        if mode == "nearest":
            indices = _rounded(sources, nearest_mode).clip(0, plan.old - 1).astype(np.int64)
            result = result.index_select(axis, constant(indices, x, torch.int64))
        else:
            filter_scale = min(plan.scale, 1) if antialias else 1
            cubic = cubic_coeff_a if mode == "cubic" else None
            indices, weights = _taps(sources, plan.old, filter_scale, cubic, exclude_outside)
            taps = result.movedim(axis, -1)[..., constant(indices, x, torch.int64)]
            result = (taps * constant(weights, result)).sum(-1).movedim(-1, axis)
    for axis, plan in plans.items() if cropping else ():
        sources = plan.sources(transform)
        outside = constant((sources < 0) | (sources > plan.old - 1), x, torch.bool)
        result = result.movedim(axis, -1).masked_fill(outside, extrapolation_value).movedim(-1, axis)
    if result.dtype != x.dtype and not x.is_floating_point():
        return result.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)
    return result


@operator("Resize", "Upsample", since=7)
def upsample(x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear", "bilinear"]) -> Tensor:
    kind: _Mode = "nearest" if mode == "nearest" else "linear"
    for shrinking in (False, True):
        # Runtimes take the nearest pixel by rounding down on the axes that grow, and up on those that shrink.
        part = [scale if (scale < 1) == shrinking else 1 for scale in scales]
        rounding: _Rounding = "ceil" if shrinking else "floor"
        x = resize(x, None, part, mode=kind, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return x


@operator("Upsample")
def upsample_image(
    x: Tensor, *, height_scale: float, width_scale: float, mode: Literal["nearest", "bilinear"]
) -> Tensor:
    return upsample(x, [1, 1, height_scale, width_scale], mode=mode)


def _can_interpolate(
    x: Tensor, plans: dict[int, _AxisResize], mode: _Mode, transform: _Transform, rounding: _Rounding
) -> bool:
    if x.ndim != 4 or not plans or min(plans) < 2:
        return False
    if mode == "nearest":
        return (transform, rounding) == ("asymmetric", "floor") and all(p.scale in (2, 4, 8) for p in plans.values())
    exact = all(plan.new > 1 and math.isclose(plan.new, plan.old * plan.scale) for plan in plans.values())
    return mode == "linear" and exact and transform in ("half_pixel", "pytorch_half_pixel", "align_corners")


def _rounded(sources: np.ndarray, rounding: _Rounding) -> np.ndarray:
    shifted = sources + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return np.floor(shifted) if rounding in ("floor", "round_prefer_ceil") else np.ceil(shifted)


def _taps(
    sources: np.ndarray, length: int, filter_scale: float, cubic: float | None, exclude_outside: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the input indices and weights for each output pixel. A `filter_scale` below 1 widens the filter."""
    reach = math.ceil((1 if cubic is None else 2) / filter_scale)
    indices = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(indices - sources[:, None]) * filter_scale
    if cubic is None:
        weights = (1 - d).clip(0)
    else:
        near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < length))
    totals = weights.sum(1, keepdims=True)
    return indices.clip(0, length - 1), weights / np.where(totals == 0, 1, totals)
