"""Reads a set's images as a model sees them, and keeps decoded ones within a budget of memory."""

import math
import threading

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Images
from treadle.vision.data.loading.crops import RandomCrop, Source
from treadle.vision.data.loading.decode import View
from treadle.vision.data.loading.decode_pool import Decoders

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]

_ENTRY_BYTES = 512
"""What Python needs to hold one cached image, besides its pixels."""
_SLAB_BYTES = 32 << 20
"""NumPy asks for huge pages for a large array. Faulting in small ones costs a third as much as decoding."""


class Reader:
    """Gives the centre of each image. The first ones, as far as they fit in `cache_bytes`, are decoded once."""

    def __init__(self, images: Images, view: View, threads: Decoders, cache_bytes: int = 0) -> None:
        self.images = images
        self._view = view
        self.threads = threads
        # Pages that are never written take no memory.
        self._cache = np.empty((min(len(images), cache_bytes // math.prod(view.shape)), *view.shape), np.uint8)
        self._cached = np.zeros(len(images), bool)

    def plain(self, indices: Indices) -> Pixels:
        if self.images.items.shape[1:] == self._view.shape:
            return self.images.take(indices)
        if (cached := self._cached[indices]).all():
            return self._cache[indices]
        pixels, missing = np.empty((len(indices), *self._view.shape), np.uint8), np.flatnonzero(~cached)
        pixels[cached], items = self._cache[indices[cached]], self.images.take(indices[missing])

        def read(number: int) -> None:
            pixels[missing[number]] = self._view.centre(items[number])

        self.threads.each(read, len(missing))
        kept = missing[indices[missing] < len(self._cache)]
        self._cache[indices[kept]], self._cached[indices[kept]] = pixels[kept], True
        return pixels


class CropReader:
    """Gives random crops. Images are kept whole as they are first decoded, until `cache_bytes` is full.

    None is ever dropped: each comes once in a pass, so no other choice of images would be found more often.
    """

    def __init__(self, images: Images, crop: RandomCrop, threads: Decoders, cache_bytes: int = 0) -> None:
        self.images = images
        self._crop = crop
        self.threads = threads
        self._sources: dict[int, Source] = {}
        self._room = cache_bytes if images.encoded else 0
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def crops(self, indices: Indices, draws: NDArray[np.float64], mirrored: NDArray[np.bool_]) -> Pixels:
        pixels = np.empty((len(indices), *self._crop.view.shape), np.uint8)
        orders = list(zip(indices.tolist(), draws.tolist(), mirrored.tolist(), strict=True))

        def read(place: int) -> None:
            index, row, mirror = orders[place]
            pixels[place] = self._crop.cut(self._sources.get(index) or self._decode(index), row, mirrored=mirror)

        self.threads.each(read, len(indices))
        return pixels

    def _decode(self, index: int) -> Source:
        decoded = self._crop.source(self.images.take(index))
        kept = self._reserve(decoded.pixels.size)
        if kept is None:
            return decoded
        kept[:] = decoded.pixels.ravel()
        source = self._sources[index] = decoded._replace(pixels=kept.reshape(decoded.pixels.shape))
        return source

    def _reserve(self, size: int) -> Pixels | None:
        """Return `size` bytes of the cache, or None if they are not to be had."""
        with self._lock:
            if size + _ENTRY_BYTES > self._room:
                return None
            if size > len(self._free):
                self._free = np.empty(min(max(_SLAB_BYTES, size), self._room), np.uint8)
            self._room -= size + _ENTRY_BYTES
            part, self._free = self._free[:size], self._free[size:]
            return part
