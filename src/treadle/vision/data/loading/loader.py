"""Micro-batches of uint8 images.

The images of an update, and how each is augmented, follow from the seed and the update's number alone.
So a run resumes at any update without replaying the earlier ones, and cutting an update into other
micro-batches does not change it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treadle.engine.plan import Plan
from treadle.vision.data.dataset import Images
from treadle.vision.data.loading import augment_pillow
from treadle.vision.data.loading.augment import DRAWS, Augmentation, Mixed, Mixes
from treadle.vision.data.loading.augment_pillow import Distortion
from treadle.vision.data.loading.augment_torch import OnDevice
from treadle.vision.data.loading.crops import RandomCrop
from treadle.vision.data.loading.decode import View
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.loading.reader import CropReader, Indices, Pixels, Reader

Batch = tuple[Pixels | Tensor, Indices | Mixed]
_BATCHES_AT_ONCE = 16


def training_reader(
    images: Images, view: View, augmentation: Augmentation, threads: Decoders, cache_bytes: int = 0
) -> Reader | CropReader:
    if augmentation.crop_area == 1:
        return Reader(images, view, threads, cache_bytes)
    return CropReader(images, RandomCrop(view, augmentation.crop_area, augmentation.crop_cover), threads, cache_bytes)


class Inputs(Protocol):
    """What a model is given for each image of a set, without augmentation."""

    @property
    def images(self) -> Images: ...
    def plain(self, indices: Indices) -> Any: ...


@dataclass(frozen=True)
class InOrder:
    """The pixels of a range of images, without augmentation. The last batch may be short."""

    reader: Inputs
    indices: range
    size: int

    @property
    def labels(self) -> Indices:
        return self.reader.images.labels[self.indices.start : self.indices.stop]

    def __iter__(self) -> Iterator[Any]:
        return self.own_share(lambda _: True)

    def own_share(self, reads: Callable[[int], bool]) -> Iterator[Pixels | None]:
        for place, start in enumerate(self.indices[:: self.size]):
            end = min(start + self.size, self.indices.stop)
            yield self.reader.plain(np.arange(start, end)) if reads(place) else None


def in_chunks(inputs: Inputs, size: int, replicas: int = 1) -> Iterator[InOrder]:
    """Yield a few batches for each replica at a time, so that the outputs of a large set are never all in memory."""
    count, stride = len(inputs.images), size * replicas * _BATCHES_AT_ONCE
    for start in range(0, count, stride):
        yield InOrder(inputs, range(start, min(start + stride, count)), size)


@dataclass(frozen=True)
class TrainingBatches:
    """The micro-batches of a range of updates. Each pass over the data leaves out its last short update."""

    reader: Reader | CropReader
    augmentation: Augmentation
    plan: Plan
    updates: range
    seed: int
    shuffle: bool
    on_device: OnDevice | None = None
    """What shifts, flips and mixes the images, if not NumPy."""
    distortion: Distortion = field(default_factory=Distortion)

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
            generator = np.random.default_rng([self.seed, update, *b"augment"])
            draws = generator.random((size, DRAWS))
            mixes = self.augmentation.draw_mixes(generator, size) if self.augmentation.mixes else None
            if self.distortion:
                draws = np.hstack([draws, generator.random((size, augment_pillow.DRAWS))])
            for start in range(0, size, micro):
                own = np.arange(start, start + micro)
                yield self._batch(indices, own, draws, mixes) if reads(start // micro) else None

    def _batch(
        self, indices: Indices, own: Indices, draws: NDArray[np.float64], mixes: NDArray[np.float64] | None
    ) -> Batch:
        """Return the images at the places `own` of an update."""
        labels = self.reader.images.labels
        if mixes is None:
            return self._images(indices[own], draws[own]), labels[indices[own]]
        # Neighbours in the update are partners, so a micro-batch needs at most two images besides its own.
        partners = np.minimum(own ^ 1, len(indices) - 1)
        needed = np.union1d(own, partners)
        pixels = self._images(indices[needed], draws[needed])
        how, places = Mixes.of(mixes[own], *pixels.shape[1:3]), (own - needed[0], partners - needed[0])
        mixed = self.on_device.mix(pixels, *places, how) if self.on_device else how.apply(pixels, *places)
        return mixed, (labels[indices[own]], labels[indices[partners]], how.shares)

    def _images(self, indices: Indices, draws: NDArray[np.float64]) -> Any:
        """Return images that are cropped, distorted, shifted and flipped, in that order."""
        rest = self.augmentation
        if isinstance(self.reader, CropReader):
            # With nothing between them, the thread that cuts an image flips it too, which saves copies of the batch.
            early = rest.flip and not (rest.shift or self.distortion or self.on_device)
            pixels = self.reader.crops(indices, draws, rest.mirrored(draws) & early)
            rest = replace(rest, flip=False) if early else rest
        else:
            pixels = self.reader.plain(indices)
        if self.distortion:
            pixels = self.distortion.apply(pixels, draws[:, DRAWS:], self.reader.threads)
        return self.on_device.move(pixels, rest, draws) if self.on_device else rest.apply(pixels, draws)
