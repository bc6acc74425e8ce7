"""Converts an image from its embedded colour profile to sRGB, which is what pretrained models have seen."""

import io
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFilter

_Conversion = Callable[[Image.Image], Image.Image]
_MIN_SHRUNK_SIDE = 700
_DISPLAY_P3 = 12
"""The code of Display P3's primaries in ITU-T H.273, which a HEIC file may give in place of an ICC profile."""
_SRGB_CURVES = (2, 13)
"""H.273's codes for an unspecified transfer function and for sRGB's."""
_P3_TO_SRGB = np.array([[1.22494, -0.22494, 0], [-0.04206, 1.04206, 0], [-0.01964, -0.07864, 1.09827]])


def to_srgb(image: Image.Image, info: Mapping[Any, Any], min_side: int | None = None) -> Image.Image:
    """Convert an 8-bit image, whose file had the metadata `info`. As in viewers, a damaged profile is ignored.

    Converting takes three times as long as decoding, so with `min_side` a large image is first shrunk towards that.
    """
    mode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if (convert := conversion(info, mode)) is None:
        return image
    if not image.has_transparency_data:
        image = image if image.mode == mode else image.convert(mode)
        factor = min(image.size) // max(min_side, _MIN_SHRUNK_SIDE) if min_side else 1
        size = (image.width // factor, image.height // factor) if factor > 1 else image.size
        return convert(image if size == image.size else image.resize(size, Image.Resampling.BOX))
    image = image.convert("RGBA")
    result = convert(image.convert(mode))
    result.putalpha(image.getchannel("A"))
    return result


def conversion(info: Mapping[Any, Any], mode: str) -> _Conversion | None:
    """Return the function that converts pixels of this mode to sRGB, or None if they need none."""
    if isinstance(profile := info.get("icc_profile"), bytes) and profile:
        return _from_icc(profile, mode)
    codes = info.get("nclx_profile") or {}
    is_p3 = codes.get("color_primaries") == _DISPLAY_P3 and codes.get("transfer_characteristics") in _SRGB_CURVES
    return _from_display_p3() if is_p3 and mode == "RGB" else None


@lru_cache(32)
def _from_icc(profile: bytes, mode: str) -> _Conversion | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None

    def convert(image: Image.Image) -> Image.Image:
        result = transform.apply(image)
        return result.convert("L") if mode == "L" else result

    # Most profiles are one of sRGB's many versions. Those are skipped, for speed and to keep the pixels exact.
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)).convert(mode)
    is_srgb = mode != "CMYK" and np.abs(np.asarray(convert(probe), int) - np.asarray(probe)).max() <= 1
    return None if is_srgb else convert


@cache
def _from_display_p3() -> _Conversion:
    size = 65
    levels = np.linspace(0, 1, size)
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    grid = np.stack(np.meshgrid(linear, linear, linear, indexing="ij")[::-1], -1)  # Red varies fastest.
    mixed = (grid @ _P3_TO_SRGB.T).clip(0, 1)
    encoded = np.where(mixed <= 0.0031308, mixed * 12.92, 1.055 * mixed ** (1 / 2.4) - 0.055)
    table = ImageFilter.Color3DLUT(size, encoded.astype(np.float32).ravel())
    return lambda image: image.filter(table)
