"""One image, however it was saved, to pixels of the model's input shape. Training and prediction share this."""

import io
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from treadle.errors import InputError
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import PHOTO_SHAPE, SMALL, WHITE_16_BIT, Box, Item, Packed
from treadle.vision.data.loading import bit_depth

MAX_PIXELS = 250_000_000
"""A phone's camera makes up to 200 million."""

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_NEARLY_WHITE = 250
# What undoes each EXIF orientation. `ImageOps.exif_transpose` also rewrites the tags, and fails on odd ones.
_UPRIGHT = dict(
    enumerate(
        map(
            Image.Transpose.__getitem__,
            ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"),
        ),
        start=2,
    )
)

# Pillow has one limit for the process, and only warns until an image is twice that large.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(InputError):
    def __init__(self, item: object, fault: str) -> None:
        super().__init__(str(item), fault)
        self.name = str(item)

    def __str__(self) -> str:
        return " ".join(self.args)


class Header(NamedTuple):
    shape: Shape
    is_16_bit: bool


@dataclass(frozen=True)
class View:
    """How a model sees an image."""

    shape: Shape
    interpolation: str = "bilinear"
    centre_crop: float = 1.0
    resize_mode: str = "crop"
    """How an image of other proportions gets the input's: crop, squash or pad."""
    padding: tuple[int, ...] = (0,)
    white_level: int = WHITE_16_BIT
    """The value that is white in a 16-bit image."""

    def centre(self, item: Item) -> NDArray[np.uint8]:
        """Give an image the input's proportions, and return its middle, whose sides are `centre_crop` of the whole.

        An image that has the input's size is taken whole. A JPEG is decoded at full size, so that it gives the
        same pixels as a lossless copy.
        """
        image, _ = self.load(item, None)
        height, width, _ = self.shape
        side = 1 if image.size == (width, height) else self.centre_crop
        if self.resize_mode == "squash":
            return self.resize(image, _centred(image, image.width * side, image.height * side))
        scale = side * (max if self.resize_mode == "pad" else min)(image.height / height, image.width / width)
        return self.resize(image, _centred(image, width * scale, height * scale))

    def load(self, item: Item, least_side: int | None) -> tuple[Image.Image, Sequence[Box]]:
        """Like the function `load`, but with the input's channels."""
        image, objects = load(item, least_side, self.white_level)
        mode = "L" if self.shape[2] == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode), objects

    def resize(self, image: Image.Image, box: Box | None = None) -> NDArray[np.uint8]:
        resampling, (height, width, _) = Image.Resampling[self.interpolation.upper()], self.shape
        if self.resize_mode != "pad":
            return np.asarray(image.resize((width, height), resampling, box)).reshape(self.shape)
        left, top, right, bottom = box or (0, 0, *image.size)
        scale = min(width / (right - left), height / (bottom - top))
        across, down = (max(round(side * scale), 1) for side in (right - left, bottom - top))
        pixels, x, y = np.full(self.shape, self.padding, np.uint8), (width - across) // 2, (height - down) // 2
        pixels[y : y + down, x : x + across] = np.atleast_3d(np.asarray(image.resize((across, down), resampling, box)))
        return pixels


def load(item: Item, least_side: int | None, white_level: int = WHITE_16_BIT) -> tuple[Image.Image, Sequence[Box]]:
    """Return an upright grey or RGB image of 8 bits, and the boxes of its objects.

    A JPEG decodes much faster at 1/2, 1/4 or 1/8 size, which is used as far as it leaves `least_side` pixels.
    """
    if isinstance(item, np.ndarray):
        return Image.fromarray(item[..., 0] if item.shape[2] == 1 else item), ()
    with opened(item) as (image, objects):
        if least_side:
            image.draft(None, (least_side, least_side))
        return as_shown(image, white_level), objects


def as_shown(image: Image.Image, white_level: int = WHITE_16_BIT) -> Image.Image:
    """Return an image upright, opaque, and as grey or RGB of 8 bits."""
    if white_level != WHITE_16_BIT:
        image = bit_depth.reopened(image)  # The caller's image must give the same pixels next time.
    shown = bit_depth.eight_bits(image, white_level)
    shown.load()
    # Pillow turns a TIFF as it decodes it, and drops the tag only from the image that it has loaded.
    if image.format != "TIFF" and (turn := upright_turn(image)) is not None:
        shown = shown.transpose(turn)
    if shown.has_transparency_data:
        shown = _opaque(shown.convert("RGBA"))
    return shown if shown.mode in ("L", "RGB") else shown.convert("RGB")


def suitable_shape(items: Iterable[Item]) -> Shape:
    """Return the input shape for a set, from the headers of these images."""
    return common_shape(map(read_header, items))


def common_shape(headers: Iterable[Header]) -> Shape:
    heights, widths, channels = zip(*(header.shape for header in headers), strict=True)
    height, width = int(np.median(heights)), int(np.median(widths))
    return (height, width, max(channels)) if max(height, width) <= SMALL else PHOTO_SHAPE


def aspect_ratio(item: Item) -> float:
    """Return an upright image's width over its height."""
    if isinstance(item, np.ndarray):
        return item.shape[1] / item.shape[0]
    image, _ = load(item, 64)
    return image.width / image.height


def read_header(item: Item) -> Header:
    if isinstance(item, np.ndarray):
        return Header((item.shape[0], item.shape[1], item.shape[2]), False)
    with opened(item) as (image, _):
        size = load(item, None)[0].size if image.width != image.height and max(image.size) <= SMALL else image.size
        return Header((size[1], size[0], 1 if Image.getmodebase(image.mode) == "L" else 3), bit_depth.is_16_bit(image))


@contextmanager
def opened(item: str | Packed) -> Iterator[tuple[Image.Image, Sequence[Box]]]:
    """Open an image without decoding it. A fault in the block is reported as the image's."""
    try:
        content, objects = item.read() if isinstance(item, Packed) else (item, ())
        with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image, objects
    except UnidentifiedImageError:
        raise UnreadableImage(item, "is not an image that can be read") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableImage(item, f"has more than the {MAX_PIXELS:,} pixels that an image may have") from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError, struct.error) as error:
        raise UnreadableImage(item, f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # Viewers show such an image as it is stored.
        return None


def _opaque(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on white, or on black if it is all but white itself.

    What lies under transparent pixels is arbitrary, and often black, as are the lines of a drawing.
    """
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.min(shown.getextrema()) >= _NEARLY_WHITE and len(set(image.getchannel("A").getextrema())) > 1:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return shown


def _centred(image: Image.Image, width: float, height: float) -> Box:
    left, top = max(image.width - width, 0) / 2, max(image.height - height, 0) / 2
    return left, top, min(left + width, image.width), min(top + height, image.height)
