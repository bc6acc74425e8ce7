"""Random resized crops: a box of random area and aspect ratio, resized to the model's input shape."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image

from treadle.vision.data.dataset import Box, ImageSet, Item
from treadle.vision.data.loading import jpeg
from treadle.vision.data.loading.augment import Indices, Pixels
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool

_MAX_ASPECT = 4 / 3
_MAX_ATTEMPTS = 100
_WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)
# For these modes torch has a SIMD version of Pillow's antialiasing filter, which is five times as fast.
_VECTORISED = ("bilinear", "bicubic")
_ENTRY_BYTES = 512
"""Python's overhead for one cached image, on top of its pixels."""
_SLAB_BYTES = 32 << 20
"""The cache grows by this much, so NumPy uses huge pages. Faults on small pages would add a third to decoding time."""


class DecodedImage(NamedTuple):
    """The pixels that every crop of an image is taken from, and its objects' bounding boxes."""

    pixels: NDArray[np.uint8]
    boxes: Sequence[Box]


@dataclass(frozen=True)
class RandomCrop:
    preprocessing: Preprocessing
    min_area: float
    min_cover: float = 0.0
    """The fraction of some bounding box, or of the image if it has none, that a crop must contain."""

    def decode(self, item: Item) -> DecodedImage:
        """Decode an image, at a resolution that is enough for the smallest possible crop.

        The resolution does not depend on the sampled crop, so a cached image gives the same bits as a fresh one.
        """
        height, width, channels = self.preprocessing.shape
        min_side = math.ceil(max(height, width) / math.sqrt(self.min_area))
        if channels == 3 and not isinstance(item, np.ndarray) and (decoded := jpeg.load(item, min_side)):
            return DecodedImage(*decoded)
        image, boxes = self.preprocessing.load(item, min_side)
        return DecodedImage(np.array(image).reshape(image.height, image.width, -1), boxes)

    def crop(self, source: DecodedImage, uniforms: Sequence[float], *, flip: bool = False) -> NDArray[np.uint8]:
        """Return a resized crop. The first four `uniforms` give its area, aspect ratio, left and top."""
        left, top, right, bottom = self._sample_box(source, uniforms)
        region, (height, width, channels) = source.pixels[top:bottom, left:right], self.preprocessing.shape
        if self.preprocessing.interpolation in _VECTORISED and self.preprocessing.resize_mode != "pad":
            # Add the batch axis in torch: NumPy would give it stride 0, which hides the channels-last layout.
            tensor = torch.from_numpy(region)[None].permute(0, 3, 1, 2)
            tensor = F.interpolate(tensor, (height, width), mode=self.preprocessing.interpolation, antialias=True)
            return (tensor.flip(3) if flip else tensor).numpy()[0].transpose(1, 2, 0)
        pixels = self.preprocessing.resize(Image.fromarray(region[..., 0] if channels == 1 else region))
        return pixels[:, ::-1] if flip else pixels

    def _sample_box(self, source: DecodedImage, uniforms: Sequence[float]) -> tuple[int, int, int, int]:
        """Sample boxes until one meets `min_cover`. After `_MAX_ATTEMPTS`, return the whole image."""
        height, width, _ = source.pixels.shape
        input_height, input_width, _ = self.preprocessing.shape
        base_aspect = input_width / input_height if self.preprocessing.resize_mode == "crop" else width / height
        for attempt in range(_MAX_ATTEMPTS):
            area = width * height * (self.min_area + (1 - self.min_area) * uniforms[0])
            aspect = base_aspect * _MAX_ASPECT ** (2 * uniforms[1] - 1)
            box_width, box_height = math.sqrt(area * aspect), math.sqrt(area / aspect)
            scale = min(1, width / box_width, height / box_height)
            left, right = _random_span(box_width * scale, width, uniforms[2])
            top, bottom = _random_span(box_height * scale, height, uniforms[3])
            box = left / width, top / height, right / width, bottom / height
            if not self.min_cover or any(_overlap(x, box) >= self.min_cover for x in source.boxes or [_WHOLE_IMAGE]):
                return left, top, right, bottom
            uniforms = np.random.default_rng([attempt, *(int(u * 2**32) for u in uniforms[:4])]).random(4).tolist()
        return 0, 0, width, height


class CropReader:
    """Reads random crops. Each decoded image is cached uncropped, until `cache_bytes` is full.

    Nothing is evicted: every image is read once per epoch, so no eviction policy would raise the hit rate.
    """

    def __init__(self, images: ImageSet, crop: RandomCrop, pool: DecodePool, cache_bytes: int = 0) -> None:
        self.images = images
        self._crop = crop
        self.pool = pool
        self._cache: dict[int, DecodedImage] = {}
        self._bytes_left = cache_bytes if images.is_encoded else 0
        self._slab = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def crops(self, indices: Indices, uniforms: NDArray[np.float64], flip: NDArray[np.bool_]) -> Pixels:
        pixels = np.empty((len(indices), *self._crop.preprocessing.shape), np.uint8)
        requests = list(zip(indices.tolist(), uniforms.tolist(), flip.tolist(), strict=True))

        def read(i: int) -> None:
            index, row, flipped = requests[i]
            pixels[i] = self._crop.crop(self._cache.get(index) or self._decode(index), row, flip=flipped)

        self.pool.for_each(read, len(indices))
        return pixels

    def _decode(self, index: int) -> DecodedImage:
        decoded = self._crop.decode(self.images.take(index))
        buffer = self._reserve(decoded.pixels.size)
        if buffer is None:
            return decoded
        buffer[:] = decoded.pixels.ravel()
        cached = self._cache[index] = decoded._replace(pixels=buffer.reshape(decoded.pixels.shape))
        return cached

    def _reserve(self, size: int) -> Pixels | None:
        """Allocate `size` bytes of the cache, or return None if they do not fit."""
        with self._lock:
            if size + _ENTRY_BYTES > self._bytes_left:
                return None
            if size > len(self._slab):
                self._slab = np.empty(min(max(_SLAB_BYTES, size), self._bytes_left), np.uint8)
            self._bytes_left -= size + _ENTRY_BYTES
            buffer, self._slab = self._slab[:size], self._slab[size:]
            return buffer


def _random_span(length: float, side: int, uniform: float) -> tuple[int, int]:
    """Return the start and end of about `length` pixels within `side`. Every start that fits is equally likely."""
    pixels = max(round(length), 1)
    start = min(int(uniform * (side - pixels + 1)), side - pixels)
    return start, start + pixels


def _overlap(target: Box, box: Box) -> float:
    """Return the fraction of `target`'s area that lies in `box`."""
    fraction = 1.0
    for axis in range(2):
        low, high = target[axis], target[axis + 2]
        fraction *= max(min(high, box[axis + 2]) - max(low, box[axis]), 0) / max(high - low, 1e-9)
    return fraction
