"""Decodes one image of any supported format to the model's input shape. Training and prediction share this code."""

import io
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from treadle.errors import InputError
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import DEFAULT_SHAPE, WHITE_16_BIT, Box, Item, ShardItem, is_small
from treadle.vision.data.loading import bit_depth, colour

MAX_PIXELS = 250_000_000
"""The largest image accepted. It leaves room for the 200 million pixels of the largest phone cameras."""
PEEK_IMAGES = 16
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_NEARLY_WHITE = 250
_REDUCING_GAP = 3
"""Shrinking by whole factors to this multiple of the final size barely changes the result, as in `Image.resize`."""
# The transposition that undoes each EXIF orientation. `ImageOps.exif_transpose` fails on malformed tags.
_TRANSPOSITIONS = {
    orientation: Image.Transpose[name]
    for orientation, name in enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
}

# Pillow's process-wide limit only warns until an image is twice as large, so `opened` enforces the limit itself.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(InputError):
    def __init__(self, item: object, reason: str) -> None:
        super().__init__(str(item), reason)
        self.name = str(item)

    def __str__(self) -> str:
        return " ".join(self.args)


class Header(NamedTuple):
    shape: Shape
    is_16_bit: bool


@dataclass(frozen=True)
class Preprocessing:
    """A model's deterministic preprocessing: its input shape, and how an image is cropped and resized to that."""

    shape: Shape
    interpolation: str = "bilinear"
    centre_crop: float = 1.0
    resize_mode: str = "crop"
    """How an image with a different aspect ratio is fitted to `shape`: crop, squash or pad."""
    padding: tuple[int, ...] = (0,)
    white_level: int = WHITE_16_BIT
    """The pixel value of a 16-bit image that maps to 255."""
    to_srgb: bool = True
    """Whether an embedded colour profile is applied."""

    def apply(self, item: Item) -> NDArray[np.uint8]:
        """Crop the central `centre_crop` fraction of the height and width, and fit it to `shape` by `resize_mode`.

        An image that already has the input's size is not cropped. A JPEG is decoded at full size, so that it gives the
        same pixels as a lossless copy.
        """
        image, _ = self.load(item, None)
        height, width, _ = self.shape
        fraction = 1 if image.size == (width, height) else self.centre_crop
        if self.resize_mode == "squash":
            return self.resize(image, _centred_box(image, image.width * fraction, image.height * fraction))
        scale = fraction * (max if self.resize_mode == "pad" else min)(image.height / height, image.width / width)
        return self.resize(image, _centred_box(image, width * scale, height * scale))

    def load(self, item: Item, min_side: int | None) -> tuple[Image.Image, Sequence[Box]]:
        needed = min_side or round(max(self.shape) / self.centre_crop)
        image, boxes = load(item, min_side, self.white_level, to_srgb=self.to_srgb, needed=needed)
        mode = "L" if self.shape[2] == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode), boxes

    def resize(self, image: Image.Image, box: Box | None = None) -> NDArray[np.uint8]:
        resampling, (height, width, _) = Image.Resampling[self.interpolation.upper()], self.shape
        if self.resize_mode != "pad":
            return np.asarray(image.resize((width, height), resampling, box)).reshape(self.shape)
        left, top, right, bottom = box or (0, 0, *image.size)
        scale = min(width / (right - left), height / (bottom - top))
        w, h = (max(round(side * scale), 1) for side in (right - left, bottom - top))
        pixels, x, y = np.full(self.shape, self.padding, np.uint8), (width - w) // 2, (height - h) // 2
        pixels[y : y + h, x : x + w] = np.atleast_3d(np.asarray(image.resize((w, h), resampling, box)))
        return pixels


def load(
    item: Item,
    min_side: int | None,
    white_level: int = WHITE_16_BIT,
    *,
    to_srgb: bool = True,
    needed: int | None = None,
) -> tuple[Image.Image, Sequence[Box]]:
    """Return an upright 8-bit grey or RGB image, and its objects' bounding boxes.

    With `min_side`, a JPEG is decoded at 1/2, 1/4 or 1/8 size for speed, as long as both sides stay >= `min_side`.
    `needed` is the side that the caller will resize to, which lets a colour conversion work on fewer pixels.
    """
    if isinstance(item, np.ndarray):
        return Image.fromarray(item[..., 0] if item.shape[2] == 1 else item), ()
    with opened(item) as (image, boxes):
        if min_side:
            image.draft(None, (min_side, min_side))
        return to_display_image(image, white_level, to_srgb=to_srgb, needed=needed), boxes


def to_display_image(
    image: Image.Image, white_level: int = WHITE_16_BIT, *, to_srgb: bool = True, needed: int | None = None
) -> Image.Image:
    """Return an image as a viewer shows it: upright, in sRGB, without alpha, and as 8-bit grey or RGB."""
    if white_level != WHITE_16_BIT:
        image = bit_depth.reopened(image)  # Loading would alter the caller's image, which may be used again.
    result = bit_depth.to_8_bit(image, white_level)
    result.load()
    if to_srgb:
        result = colour.to_srgb(result, image.info, needed and _REDUCING_GAP * needed)
    # Skip TIFFs: Pillow has oriented their pixels on decoding, though `image` may still have the tag.
    if image.format != "TIFF" and (transposition := exif_transposition(image)) is not None:
        result = result.transpose(transposition)
    if result.has_transparency_data:
        result = _flatten_alpha(result.convert("RGBA"))
    return result if result.mode in ("L", "RGB") else result.convert("RGB")


def peek_shape(items: Iterable[Item]) -> Shape | None:
    headers = list(map(read_header, islice(items, PEEK_IMAGES)))
    return common_shape(headers) if headers else None


def common_shape(headers: Iterable[Header]) -> Shape:
    """Return the images' median size if that `is_small`, and otherwise `DEFAULT_SHAPE`."""
    heights, widths, channels = zip(*(header.shape for header in headers), strict=True)
    height, width = int(np.median(heights)), int(np.median(widths))
    return (height, width, max(channels)) if is_small((height, width)) else DEFAULT_SHAPE


def aspect_ratio(item: Item) -> float:
    """Return width / height, after EXIF orientation."""
    if isinstance(item, np.ndarray):
        return item.shape[1] / item.shape[0]
    image, _ = load(item, 64, to_srgb=False)
    return image.width / image.height


def read_header(item: Item) -> Header:
    if isinstance(item, np.ndarray):
        return Header((item.shape[0], item.shape[1], item.shape[2]), False)
    with opened(item) as (image, _):
        # EXIF orientation may swap the sides. Decode to find out only for small images, whose size sets the input's.
        width, height = load(item, None)[0].size if image.width != image.height and is_small(image.size) else image.size
        return Header((height, width, 1 if Image.getmodebase(image.mode) == "L" else 3), bit_depth.is_16_bit(image))


@contextmanager
def opened(item: str | ShardItem) -> Iterator[tuple[Image.Image, Sequence[Box]]]:
    """Open an image without decoding it. Errors, including those in the `with` block, become `UnreadableImage`."""
    try:
        content, boxes = item.read() if isinstance(item, ShardItem) else (item, ())
        with _open(content) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image, boxes
    except UnidentifiedImageError:
        raise UnreadableImage(item, "is not an image in a supported format") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableImage(item, f"has more than the {MAX_PIXELS:,} pixels that an image may have") from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError, struct.error) as error:
        raise UnreadableImage(
            item, f"cannot be read: {getattr(error, 'strerror', None) or str(error).strip()}"
        ) from None


def _open(content: str | bytes) -> Image.Image:
    """Open a file by its content, whatever its name. libheif is loaded only when a file needs it."""
    try:
        return Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=_FORMATS)
    except UnidentifiedImageError:
        with io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb") as file:  # noqa: PTH123
            if (start := file.read(12))[4:8] != b"ftyp" or start[8:] not in _HEIF_BRANDS:
                raise
            from pi_heif.as_plugin import HeifImageFile

            return HeifImageFile(io.BytesIO(start + file.read()))


def exif_transposition(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # Viewers ignore malformed EXIF data too.
        return None


def _flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite an RGBA image onto white, or onto black if the result would be nearly all white.

    Dropping the alpha channel would not do: transparent pixels often store black, like the lines of a drawing.
    """
    result = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.min(result.getextrema()) >= _NEARLY_WHITE and len(set(image.getchannel("A").getextrema())) > 1:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return result


def _centred_box(image: Image.Image, width: float, height: float) -> Box:
    left, top = max(image.width - width, 0) / 2, max(image.height - height, 0) / 2
    return left, top, min(left + width, image.width), min(top + height, image.height)
