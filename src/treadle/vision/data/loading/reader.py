"""Reads batches of preprocessed images by index, with an in-memory cache of decoded images."""

import math
import threading

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.augment import Indices, Pixels
from treadle.vision.data.loading.crops import DecodedImage, RandomCrop
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool

_ENTRY_BYTES = 512
"""Python's overhead for one cached image, on top of its pixels."""
_SLAB_BYTES = 32 << 20
"""The cache grows by this much, so NumPy uses huge pages. Faults on small pages would add a third to decoding time."""


class ImageReader:
    """Reads preprocessed, unaugmented images. Caches the first images of the set, as many as fit in `cache_bytes`."""

    def __init__(self, images: ImageSet, preprocessing: Preprocessing, pool: DecodePool, cache_bytes: int = 0) -> None:
        self.images = images
        self.preprocessing = preprocessing
        self.pool = pool
        capacity = min(len(images), cache_bytes // math.prod(preprocessing.shape))
        self._cache = np.empty((capacity, *preprocessing.shape), np.uint8)  # Unwritten pages take no memory.
        self._cached = np.zeros(len(images), bool)

    def read(self, indices: Indices) -> Pixels:
        if self.images.items.shape[1:] == self.preprocessing.shape:
            return self.images.take(indices)
        if (cached := self._cached[indices]).all():
            return self._cache[indices]
        pixels, missing = np.empty((len(indices), *self.preprocessing.shape), np.uint8), np.flatnonzero(~cached)
        pixels[cached], items = self._cache[indices[cached]], self.images.take(indices[missing])

        def read(i: int) -> None:
            pixels[missing[i]] = self.preprocessing.apply(items[i])

        self.pool.for_each(read, len(missing))
        to_cache = missing[indices[missing] < len(self._cache)]
        self._cache[indices[to_cache]], self._cached[indices[to_cache]] = pixels[to_cache], True
        return pixels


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
