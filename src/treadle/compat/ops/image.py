"""The part of `tf.image` that input pipelines use. An image is [height, width, channels], alone or in a batch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.compat.dtypes import as_dtype
from treadle.compat.ops.arrays import slice_
from treadle.compat.ops.random import uniform
from treadle.compat.ops.symbolic import op
from treadle.compat.tensors import convert, int_list
from treadle.errors import DimensionError, UnsupportedError


@op("image.convert_image_dtype")
def convert_image_dtype(image: Any, dtype: Any) -> Tensor:
    image = convert(image)
    source, target = as_dtype(image.dtype), as_dtype(dtype)
    if source == target or (source.is_floating and target.is_floating):
        return convert(image, target)
    if not (source.is_floating or target.is_floating):
        raise UnsupportedError(f"convert_image_dtype from {source} to {target} is not supported; go through float32")
    if target.is_floating:
        return convert(image, target) * (1 / source.max)
    return convert(image * (target.max + 0.5), target)


@op("image.per_image_standardization")
def per_image_standardization(image: Any) -> Tensor:
    image = convert(image, "float32")
    deviation, mean = torch.std_mean(image, (-3, -2, -1), correction=0, keepdim=True)
    return (image - mean) / deviation.clamp(min=math.prod(image.shape[-3:]) ** -0.5)


@op("image.resize")
def resize(images: Any, size: Any, method: str = "bilinear", *, antialias: bool = False) -> Tensor:
    if method not in ("bilinear", "nearest"):
        raise UnsupportedError(f"tf.image.resize does not support method={method!r}; use 'bilinear' or 'nearest'")
    x, bilinear = convert(images), method == "bilinear"
    channels_first = x.reshape(-1, *x.shape[-3:]).movedim(-1, 1).float()
    mode = "bilinear" if bilinear else "nearest-exact"
    resized = F.interpolate(channels_first, int_list(size), mode=mode, antialias=antialias and bilinear).movedim(1, -1)
    return (resized if x.ndim == 4 else resized[0]).to(torch.float32 if bilinear else x.dtype)


@op("image.resize_with_crop_or_pad")
def resize_with_crop_or_pad(image: Any, target_height: int, target_width: int) -> Tensor:
    image = convert(image)
    top, left = int((target_height - image.shape[-3]) / 2), int((target_width - image.shape[-2]) / 2)
    return _pad_or_crop(image, top, left, target_height, target_width)


@op("image.pad_to_bounding_box")
def pad_to_bounding_box(
    image: Any, offset_height: int, offset_width: int, target_height: int, target_width: int
) -> Tensor:
    image = convert(image)
    height, width = image.shape[-3:-1]
    if not (0 <= offset_height <= target_height - height and 0 <= offset_width <= target_width - width):
        raise DimensionError(f"an image of {height}x{width} does not fit in the bounding box at that offset")
    return _pad_or_crop(image, offset_height, offset_width, target_height, target_width)


@op("image.flip_left_right")
def flip_left_right(image: Any) -> Tensor:
    return convert(image).flip(-2)


@op("image.random_flip_left_right")
def random_flip_left_right(image: Any, seed: int | None = None) -> Tensor:
    image = convert(image)
    return image.flip(-2).where(uniform([*image.shape[:-3], 1, 1, 1], seed=seed) < 0.5, image)


@op("image.random_crop")
def random_crop(value: Any, size: Any, seed: int | None = None) -> Tensor:
    value, sizes = convert(value), int_list(size)
    num_offsets = [whole - part + 1 for whole, part in zip(value.shape, sizes, strict=False)]
    if len(sizes) != value.ndim or min(num_offsets) < 1:
        raise DimensionError(f"a crop of shape {sizes} does not fit in shape {list(value.shape)}")
    return slice_(value, uniform([value.ndim], 0, 2**31 - 1, "int32", seed) % convert(num_offsets), sizes)


def _pad_or_crop(image: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """Put the image at (`top`, `left`) on a zero canvas of the given size, cropping whatever falls outside."""
    return F.pad(image, (0, 0, left, width - left - image.shape[-2], top, height - top - image.shape[-3]))
