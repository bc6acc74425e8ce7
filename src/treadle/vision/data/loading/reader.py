"""Reads batches of preprocessed images by index or in order, with an in-memory cache of decoded images."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.augment import Indices, Pixels
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool

_BATCHES_PER_CHUNK = 16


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


class InputSource(Protocol):
    """A source of unaugmented model inputs for a set of images, such as an `ImageReader` or a cache of tokens."""

    @property
    def images(self) -> ImageSet: ...
    def read(self, indices: Indices) -> Any: ...


@dataclass(frozen=True)
class SequentialBatches:
    """Unaugmented batches of a range of images, in order. The last batch may be short."""

    reader: InputSource
    indices: range
    size: int

    @property
    def labels(self) -> Indices:
        return self.reader.images.labels[self.indices.start : self.indices.stop]

    def __iter__(self) -> Iterator[Any]:
        return self.own_share(lambda _: True)

    def own_share(self, reads: Callable[[int], bool]) -> Iterator[Pixels | None]:
        for number, start in enumerate(self.indices[:: self.size]):
            end = min(start + self.size, self.indices.stop)
            yield self.reader.read(np.arange(start, end)) if reads(number) else None


def evaluation_chunks(inputs: InputSource, size: int, replicas: int = 1) -> Iterator[SequentialBatches]:
    """Split a set into chunks of a few batches per replica, so that its outputs are never all in memory at once."""
    count, stride = len(inputs.images), size * replicas * _BATCHES_PER_CHUNK
    for start in range(0, count, stride):
        yield SequentialBatches(inputs, range(start, min(start + stride, count)), size)
