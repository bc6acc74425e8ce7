"""One image, from a file or an array, to pixels of the model's input shape."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from treadle.errors import InputError
from treadle.vision.data.known import Shape

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""

_MAX_ASPECT = 4 / 3


class UnreadableImage(InputError):
    pass


def read_shape(name: str) -> Shape:
    with _opened(name) as image:
        return image.height, image.width, 1 if Image.getmodebase(image.mode) == "L" else 3


def centre(item: Any, shape: Shape, side: float) -> NDArray[np.uint8]:
    """Return the largest centred box of the input's proportions, with its sides scaled by `side`."""
    image = _load(item, shape, side)
    scale = side * min(image.height / shape[0], image.width / shape[1])
    return _resize(image, _place(image, shape[1] * scale, shape[0] * scale, 0.5, 0.5), shape)


def random_crop(item: Any, shape: Shape, least_area: float, draws: Sequence[float]) -> NDArray[np.uint8]:
    """Return a box whose area, proportions and place come from four uniform draws."""
    image = _load(item, shape, math.sqrt(least_area))
    area = image.width * image.height * (least_area + (1 - least_area) * draws[0])
    aspect = shape[1] / shape[0] * _MAX_ASPECT ** (2 * draws[1] - 1)
    width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
    fit = min(1, image.width / width, image.height / height)
    return _resize(image, _place(image, width * fit, height * fit, draws[2], draws[3]), shape)


@contextmanager
def _opened(name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(name) as image:
            yield image
    except UnidentifiedImageError:
        raise UnreadableImage(f"{name} is not an image that can be read") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"{name} cannot be read: {error}") from None


def _load(item: Any, shape: Shape, least_side: float) -> Image.Image:
    if isinstance(item, np.ndarray):
        return Image.fromarray(item[..., 0] if item.shape[2] == 1 else item)
    with _opened(item) as opened:
        # A JPEG decodes much faster at 1/2, 1/4 or 1/8 size. Keep enough pixels for the smallest box.
        needed = math.ceil(max(shape[:2]) / least_side)
        opened.draft(None, (needed, needed))
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode == "P":
            image = image.convert("RGBA")
        return image.convert("L" if shape[2] == 1 else "RGB")


def _place(image: Image.Image, width: float, height: float, across: float, down: float) -> Box:
    left, top = max(image.width - width, 0) * across, max(image.height - height, 0) * down
    return left, top, min(left + width, image.width), min(top + height, image.height)


def _resize(image: Image.Image, box: Box, shape: Shape) -> NDArray[np.uint8]:
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR, box)).reshape(shape)
