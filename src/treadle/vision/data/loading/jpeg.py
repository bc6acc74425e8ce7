"""Fast JPEG decoding with simplejpeg. Random crops use it, because they decode the most images.

Pillow uses libjpeg-turbo too, but holds the GIL while it parses the header in Python and copies the pixels twice.
"""

import io
import math
from collections.abc import Sequence

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from treadle.vision.data.dataset import Box, ShardItem
from treadle.vision.data.loading import colour, decode

_JPEG_MAGIC = b"\xff\xd8\xff"
_MARKERS = (b"Exif\0\0", b"tiff:Orientation", b"ICC_PROFILE\0")
"""A file that contains none of these has no EXIF or XMP orientation, and no colour profile."""


def load(item: str | ShardItem, min_side: int) -> tuple[NDArray[np.uint8], Sequence[Box]] | None:
    """Return the pixels of `decode.load` as an RGB array, or None if the caller must fall back to `decode.load`.

    The fallback handles other formats, CMYK, orientation, colour profiles, and large, damaged or missing files.
    """
    try:
        content, boxes = item.read() if isinstance(item, ShardItem) else (_read(item), ())
        if not content.startswith(_JPEG_MAGIC):
            return None
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        if colours not in ("YCbCr", "Gray") or height * width > decode.MAX_PIXELS or _needs_pillow(content):
            return None
        shrink = max(factor for factor in (1, 2, 4, 8) if factor == 1 or min(height, width) // factor >= min_side)
        size = math.ceil(height / shrink), math.ceil(width / shrink)
        pixels = simplejpeg.decode_jpeg(content, min_height=size[0], min_width=size[1])
    except (OSError, ValueError, KeyError):  # simplejpeg raises KeyError for an unusual chroma subsampling.
        return None
    # For a tiny image, several scales give the same size, and simplejpeg may pick a different one than Pillow.
    return (pixels, boxes) if min(size) >= 8 else None


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        start = file.read(len(_JPEG_MAGIC))
        return start + file.readall() if start == _JPEG_MAGIC else start


def _needs_pillow(content: bytes) -> bool:
    if not any(marker in content for marker in _MARKERS):
        return False
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        return decode.exif_transposition(image) is not None or colour.conversion(image.info, image.mode) is not None
