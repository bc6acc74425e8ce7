"""Micro-batches of uint8 images.

The images of an update, and how each is augmented, follow from the seed and the update's number alone.
So a run resumes at any update without replaying the earlier ones, and cutting an update into other
micro-batches does not change it.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.engine.plan import Plan
from treadle.vision.data import decode
from treadle.vision.data.augment import DRAWS, Augmentation
from treadle.vision.data.dataset import Images
from treadle.vision.data.known import Shape

Batch = tuple[NDArray[np.uint8], NDArray[np.int64]]

CACHE_BYTES = 1 << 30
_CENTRE_OF_CROPPED = 224 / 256
"""A model that is trained on crops sees objects enlarged, so validation enlarges them a little too."""


class Reader:
    """Reads images at one shape. A set that fits in `CACHE_BYTES` is decoded once, unless it is cropped."""

    def __init__(self, images: Images, shape: Shape, augmentation: Augmentation, threads: Executor) -> None:
        self.images = images
        self._shape = shape
        self._augmentation = augmentation
        self._threads = threads
        self._cache: NDArray[np.uint8] | None = None
        self._cached = np.zeros(len(images), bool)
        if images.items.shape[1:] == shape and augmentation.crop_area == 1:
            self._cache, self._cached[:] = images.items, True
        elif len(images) * np.prod(shape) <= CACHE_BYTES:
            self._cache = np.empty((len(images), *shape), np.uint8)

    def plain(self, indices: NDArray[np.int64]) -> Batch:
        if self._cache is None:
            return self._decode(indices), self.images.labels[indices]
        if len(missing := indices[~self._cached[indices]]):
            self._cache[missing] = self._decode(missing)
            self._cached[missing] = True
        return self._cache[indices], self.images.labels[indices]

    def augmented(self, indices: NDArray[np.int64], draws: NDArray[np.float64]) -> Batch:
        area = self._augmentation.crop_area
        if area == 1:
            pixels, _ = self.plain(indices)
        else:
            crops = self._threads.map(
                lambda item, row: decode.random_crop(item, self._shape, area, row), self.images.items[indices], draws
            )
            pixels = np.stack(list(crops))
        return self._augmentation.apply(pixels, draws), self.images.labels[indices]

    def in_order(self, size: int) -> "InOrder":
        return InOrder(self, size)

    def _decode(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        side = 1 if self._augmentation.crop_area == 1 else _CENTRE_OF_CROPPED
        items = self.images.items[indices]
        return np.stack(list(self._threads.map(lambda item: decode.centre(item, self._shape, side), items)))


@dataclass(frozen=True)
class InOrder:
    """Every image once, without augmentation. The last batch may be short."""

    reader: Reader
    size: int

    def __iter__(self) -> Iterator[Any]:
        return self.own_share(lambda _: True)

    def own_share(self, reads: Callable[[int], bool]) -> Iterator[Batch | None]:
        count = len(self.reader.images)
        for place, start in enumerate(range(0, count, self.size)):
            yield self.reader.plain(np.arange(start, min(start + self.size, count))) if reads(place) else None


@dataclass(frozen=True)
class TrainingBatches:
    """The micro-batches of a range of updates. Each pass over the data leaves out its last short update."""

    reader: Reader
    plan: Plan
    updates: range
    seed: int
    shuffle: bool

    def __len__(self) -> int:
        return len(self.updates) * self.plan.replicas * self.plan.accumulation

    def __iter__(self) -> Iterator[Any]:
        return self.own_share(lambda _: True)

    def own_share(self, reads: Callable[[int], bool]) -> Iterator[Batch | None]:
        count, size, micro = len(self.reader.images), self.plan.global_batch, self.plan.micro_batch
        order = np.arange(count)
        for update in self.updates:
            sweep, place = divmod(update, count // size)
            if self.shuffle and (place == 0 or update == self.updates.start):
                order = np.random.default_rng([self.seed, sweep, *b"order"]).permutation(count)
            indices = order[place * size : (place + 1) * size]
            draws = np.random.default_rng([self.seed, update, *b"augment"]).random((size, DRAWS))
            for start in range(0, size, micro):
                part = slice(start, start + micro)
                yield self.reader.augmented(indices[part], draws[part]) if reads(start // micro) else None
