"""Grid sampling, and the box operators of object detection."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.onnx.registry import operator


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: int,
) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(x.dtype, grid.dtype), torch.float32)
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x.to(dtype), grid.to(dtype), name, padding_mode, bool(align_corners)).to(x.dtype)


@operator("RoiAlign")
def align_regions(
    x: Tensor,
    boxes: list[float],
    samples: list[int],
    *,
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "output_half_pixel",
) -> Tensor:
    """The boxes have no gradient, as in torchvision. Mode "max" takes the largest weighted pixel, as in ONNX."""
    centred = coordinate_transformation_mode == "half_pixel"

    def taps(start: float, end: float, bins: int, length: int) -> tuple[Tensor, Tensor]:
        """Along one axis, return the two pixels around each sample point and their weights, as [bins, 2 * points]."""
        size = (end - start if centred else max(end - start, 1)) / bins
        points = sampling_ratio or max(math.ceil(size), 1)
        coords = start + (np.arange(bins)[:, None] + (np.arange(points) + 0.5) / points) * size
        inside, coords = (coords >= -1) & (coords <= length), coords.clip(0, length - 1)
        low = coords.astype(np.int64)
        weights = np.hstack([(1 - (coords - low)) * inside, (coords - low) * inside]) * bool(sampling_ratio or size > 0)
        pixels = np.hstack([low, (low + 1).clip(max=length - 1)])
        return torch.tensor(pixels, device=x.device), torch.tensor(weights, dtype=x.dtype, device=x.device)

    regions = []
    for sample, box in zip(samples, np.reshape(boxes, (-1, 4)) * spatial_scale - centred / 2, strict=True):
        rows, down = taps(box[1], box[3], output_height, x.shape[2])
        columns, across = taps(box[0], box[2], output_width, x.shape[3])
        corners = x[sample][:, rows[:, :, None, None], columns] * (down[:, :, None, None] * across)
        regions.append(4 * corners.mean((2, 4)) if mode == "avg" else corners.amax((2, 4)))
    return torch.stack(regions) if regions else x.new_zeros(0, x.shape[1], output_height, output_width)


@operator("NonMaxSuppression", differentiable=False)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: int | None = None,
    iou_threshold: float | None = None,
    threshold: float | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    first, second = boxes.detach().float().cpu().chunk(2, -1)
    first, second = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    lows, highs = first.minimum(second).numpy(), first.maximum(second).numpy()
    ranked = scores.detach().float().cpu().numpy()
    kept = []
    for sample, label in np.ndindex(*scores.shape[:2]):
        low, high, class_scores = lows[sample], highs[sample], ranked[sample, label]
        areas, order = (high - low).prod(1), np.argsort(-class_scores, kind="stable")
        order = order if threshold is None else order[class_scores[order] > threshold]
        for _ in range(max_boxes or 0):
            if not len(order):
                break
            best, order = order[0], order[1:]
            kept.append([sample, label, best])
            intersection = (np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])).clip(0).prod(1)
            union = areas[best] + areas[order] - intersection
            order = order[intersection / np.where(union > 0, union, 1) <= (iou_threshold or 0)]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device).reshape(-1, 3)
