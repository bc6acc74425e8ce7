"""A short way from an ordinary JPEG to RGB pixels, for random crops, which decode most.

Pillow runs libjpeg-turbo too, but holds the GIL while it parses the header in Python and copies the pixels twice.
"""

import io
import math
from collections.abc import Sequence

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from treadle.vision.data.dataset import Box, Packed
from treadle.vision.data.loading import decode

_START = b"\xff\xd8\xff"
_ORIENTING = (b"Exif\0\0", b"tiff:Orientation")
"""A file with neither of these has no orientation, in EXIF or in XMP."""


def load(item: str | Packed, least_side: int) -> tuple[NDArray[np.uint8], Sequence[Box]] | None:
    """Return what `decode.load` does, in RGB, or None for all that is left to it.

    That is every other format, CMYK, an image to be turned, and whatever is too large, damaged or missing.
    """
    try:
        content, objects = item.read() if isinstance(item, Packed) else (_read(item), ())
        if not content.startswith(_START):
            return None
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        if colours not in ("YCbCr", "Gray") or height * width > decode.MAX_PIXELS or _is_turned(content):
            return None
        shrink = max(factor for factor in (1, 2, 4, 8) if factor == 1 or min(height, width) // factor >= least_side)
        size = math.ceil(height / shrink), math.ceil(width / shrink)
        pixels = simplejpeg.decode_jpeg(content, min_height=size[0], min_width=size[1])
    except (OSError, ValueError, KeyError):  # The last is for a kind of subsampling that simplejpeg has no name for.
        return None
    # A tiny image has one size at several scales, of which simplejpeg takes the smallest.
    return (pixels, objects) if min(size) >= 8 else None


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        start = file.read(len(_START))
        return start + file.readall() if start == _START else start


def _is_turned(content: bytes) -> bool:
    if not any(mark in content for mark in _ORIENTING):
        return False
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        return decode.upright_turn(image) is not None
