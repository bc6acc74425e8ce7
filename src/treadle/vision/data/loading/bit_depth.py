"""Reads the full values of 16-bit images, and scales them to the 8 bits that a model receives."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from treadle.vision.data.dataset import WHITE_16_BIT

_16_BIT_COLOUR = ("RGB;16", "RGBA;16", "RGBX;16", "LA;16")
"""The Pillow raw modes for which Pillow keeps only the high byte of each value."""
_SWAPPED_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_16_bit(image: Image.Image) -> bool:
    """Whether the header declares 16 bits. Call this before `image.load()`, which reduces colour images to 8 bits."""
    return image.mode.startswith("I") or _raw_mode(image).startswith(_16_BIT_COLOUR)


def read_values(image: Image.Image) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
    """Return the stored values of a 16-bit image, with the channels last, and its 8-bit alpha if it has any."""
    alpha = None
    if image.mode.startswith("I"):
        values = np.asarray(image)[..., None]
    elif (mode := _raw_mode(image)).startswith("LA"):
        stored = _decode_as(image, "RGBA")  # The four "channels" are the two bytes of grey and the two of alpha.
        values, alpha = stored[..., :1].astype(np.uint16) << 8 | stored[..., 1:2], stored[..., 2]
    else:
        high, low = _decode_as(image, mode), _decode_as(image, mode[:-1] + _SWAPPED_ORDER[mode[-1]])
        values = high[..., :3].astype(np.uint16) << 8 | low[..., :3]
        alpha = high[..., 3] if image.mode == "RGBA" else None
    if (key := image.info.get("transparency")) is not None:
        alpha = np.where((values == key).all(-1), 0, 255).astype(np.uint8)
    return values, alpha


def to_8_bit(image: Image.Image, white_level: int) -> Image.Image:
    """Convert a 16-bit image to 8 bits, mapping `white_level` and above to 255.

    Pillow's own conversion clips grey values at 255, and assumes that colour values fill all 16 bits.
    """
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):  # In a PGM, mode "I" has only 16 bits.
        raise ValueError("its signed or 32-bit values have no fixed range; save it with 8 or 16 bits")
    if not (image.mode.startswith("I") if white_level == WHITE_16_BIT else is_16_bit(image)):
        return image
    values, alpha = read_values(image)
    if white_level == WHITE_16_BIT:
        pixels = (values >> 8).astype(np.uint8)
    else:
        pixels = (values.clip(0, white_level).astype(np.uint32) * 256 // (white_level + 1)).astype(np.uint8)
    # Invert a TIFF in which 0 means white, because Pillow does so only for 8 bits or fewer.
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        pixels = 255 - pixels
    pixels = pixels if alpha is None else np.dstack([pixels, alpha])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def reopened(image: Any) -> Any:
    """Reopen a 16-bit colour image, since loading it discards the low bytes. Return any other image unchanged."""
    if not _raw_mode(image).startswith(_16_BIT_COLOUR):
        return image
    again = Image.open(image.fp, formats=[image.format])
    again.seek(image.tell())
    return again


def _raw_mode(image: Image.Image) -> str:
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        return ""
    codec, _, _, arguments = image.tile[0]
    if codec == "ppm" and arguments == ("RGB", WHITE_16_BIT):
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _decode_as(image: Image.Image, raw_mode: str) -> NDArray[np.uint8]:
    """Decode an image's file again, with another raw mode."""

    def with_raw_mode(tile: Any) -> Any:
        if tile.codec_name == "ppm":
            return tile._replace(codec_name="raw", args=raw_mode)
        return tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)

    again = reopened(image)
    again.tile = list(map(with_raw_mode, again.tile))
    return np.asarray(again)
