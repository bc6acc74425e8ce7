"""Micro-batches of uint8 images.

The images of an update, and how each is augmented, follow from the seed and the update's number alone.
So a run resumes at any update without replaying the earlier ones, and cutting an update into other
micro-batches does not change it.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.engine.plan import Plan
from treadle.vision.data.augment import DRAWS, Augmentation, Mixed, mix
from treadle.vision.data.dataset import Images
from treadle.vision.data.decode import View

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]


class Reader:
    """Reads images as a model sees them. The first ones, as far as they fit in `cache_bytes`, are decoded once."""

    def __init__(self, images: Images, view: View, threads: Executor, cache_bytes: int = 0) -> None:
        self.images = images
        self._view = view
        self._threads = threads
        # Pages that are never written take no memory.
        self._cache = np.empty((min(len(images), cache_bytes // math.prod(view.shape)), *view.shape), np.uint8)
        self._cached = np.zeros(len(images), bool)

    def plain(self, indices: Indices) -> Pixels:
        if self.images.items.shape[1:] == self._view.shape:
            return self.images.take(indices)
        pixels, cached = np.empty((len(indices), *self._view.shape), np.uint8), self._cached[indices]
        pixels[cached] = self._cache[indices[cached]]
        if len(missing := np.flatnonzero(~cached)):
            pixels[missing] = list(self._threads.map(self._view.centre, self.images.take(indices[missing])))
            kept = missing[indices[missing] < len(self._cache)]
            self._cache[indices[kept]], self._cached[indices[kept]] = pixels[kept], True
        return pixels

    def augmented(self, indices: Indices, augmentation: Augmentation, draws: NDArray[np.float64]) -> Pixels:
        area, cover = augmentation.crop_area, augmentation.crop_cover
        if area == 1:
            return augmentation.apply(self.plain(indices), draws)
        items = self.images.take(indices)
        crops = self._threads.map(lambda item, row: self._view.random_crop(item, area, cover, row), items, draws)
        return augmentation.apply(np.stack(list(crops)), draws)


@dataclass(frozen=True)
class InOrder:
    """The pixels of a range of images, without augmentation. The last batch may be short."""

    reader: Reader
    indices: range
    size: int

    def __iter__(self) -> Iterator[Any]:
        return self.own_share(lambda _: True)

    def own_share(self, reads: Callable[[int], bool]) -> Iterator[Pixels | None]:
        for place, start in enumerate(self.indices[:: self.size]):
            end = min(start + self.size, self.indices.stop)
            yield self.reader.plain(np.arange(start, end)) if reads(place) else None


@dataclass(frozen=True)
class TrainingBatches:
    """The micro-batches of a range of updates. Each pass over the data leaves out its last short update."""

    reader: Reader
    augmentation: Augmentation
    plan: Plan
    updates: range
    seed: int
    shuffle: bool

    def __len__(self) -> int:
        return len(self.updates) * self.plan.replicas * self.plan.accumulation

    def __iter__(self) -> Iterator[Any]:
        return self.own_share(lambda _: True)

    def own_share(self, reads: Callable[[int], bool]) -> Iterator[tuple[Pixels, Indices | Mixed] | None]:
        count, size, micro = len(self.reader.images), self.plan.global_batch, self.plan.micro_batch
        order = np.arange(count)
        for update in self.updates:
            sweep, place = divmod(update, count // size)
            if self.shuffle and (place == 0 or update == self.updates.start):
                order = np.random.default_rng([self.seed, sweep, *b"order"]).permutation(count)
            indices = order[place * size : (place + 1) * size]
            generator = np.random.default_rng([self.seed, update, *b"augment"])
            draws = generator.random((size, DRAWS))
            mixes = self.augmentation.draw_mixes(generator, size) if self.augmentation.mixes else None
            for start in range(0, size, micro):
                own = np.arange(start, start + micro)
                yield self._batch(indices, own, draws, mixes) if reads(start // micro) else None

    def _batch(
        self, indices: Indices, own: Indices, draws: NDArray[np.float64], mixes: NDArray[np.float64] | None
    ) -> tuple[Pixels, Indices | Mixed]:
        """Return the images at the places `own` of an update."""
        labels = self.reader.images.labels
        if mixes is None:
            return self.reader.augmented(indices[own], self.augmentation, draws[own]), labels[indices[own]]
        # Neighbours in the update are partners, so a micro-batch needs at most two images besides its own.
        partners = np.minimum(own ^ 1, len(indices) - 1)
        needed = np.union1d(own, partners)
        pixels = self.reader.augmented(indices[needed], self.augmentation, draws[needed])
        mixed, shares = mix(pixels[own - needed[0]], pixels[partners - needed[0]], mixes[own])
        return mixed, (labels[indices[own]], labels[indices[partners]], shares)
