"""Builds shuffled and augmented micro-batches of uint8 images for training.

An update's images and augmentation depend only on the seed and the update number. So a run resumes at any update
without replaying earlier ones, and the micro-batch size does not change the update.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treadle.engine.plan import Plan
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading import augment, augment_pillow
from treadle.vision.data.loading.augment import Augmentation, Indices, MixedTarget, MixParams, Pixels
from treadle.vision.data.loading.augment_pillow import PillowAugmentation
from treadle.vision.data.loading.augment_torch import DeviceAugmenter
from treadle.vision.data.loading.crops import CropReader, RandomCrop
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader

Batch = tuple[Pixels | Tensor, Indices | MixedTarget]


def training_reader(
    images: ImageSet, preprocessing: Preprocessing, augmentation: Augmentation, pool: DecodePool, cache_bytes: int = 0
) -> ImageReader | CropReader:
    if augmentation.crop_area == 1:
        return ImageReader(images, preprocessing, pool, cache_bytes)
    crop = RandomCrop(preprocessing, augmentation.crop_area, augmentation.crop_cover)
    return CropReader(images, crop, pool, cache_bytes)


@dataclass(frozen=True)
class TrainingBatches:
    """The augmented micro-batches of a range of updates. Each epoch drops the images that do not fill an update."""

    reader: ImageReader | CropReader
    augmentation: Augmentation
    plan: Plan
    updates: range
    seed: int
    shuffle: bool
    on_device: DeviceAugmenter | None = None
    """If set, shifts, flips and mixing run on the training device instead of in NumPy."""
    distortion: PillowAugmentation = field(default_factory=PillowAugmentation)

    def __len__(self) -> int:
        return len(self.updates) * self.plan.replicas * self.plan.accumulation

    def __iter__(self) -> Iterator[Any]:
        return self.own_share(lambda _: True)

    def own_share(self, reads: Callable[[int], bool]) -> Iterator[Batch | None]:
        count, size, micro = len(self.reader.images), self.plan.global_batch, self.plan.micro_batch
        order = np.arange(count)
        for update in self.updates:
            epoch, step = divmod(update, count // size)
            if self.shuffle and (step == 0 or update == self.updates.start):
                order = np.random.default_rng([self.seed, epoch, *b"order"]).permutation(count)
            indices = order[step * size : (step + 1) * size]
            generator = np.random.default_rng([self.seed, update, *b"augment"])
            uniforms = generator.random((size, augment.UNIFORMS_PER_IMAGE))
            mixes = self.augmentation.sample_mixes(generator, size) if self.augmentation.mixes else None
            if self.distortion:
                uniforms = np.hstack([uniforms, generator.random((size, augment_pillow.UNIFORMS_PER_IMAGE))])
            for start in range(0, size, micro):
                rows = np.arange(start, start + micro)
                yield self._batch(indices, rows, uniforms, mixes) if reads(start // micro) else None

    def _batch(
        self, indices: Indices, rows: Indices, uniforms: NDArray[np.float64], mixes: NDArray[np.float64] | None
    ) -> Batch:
        """Return one micro-batch: the given `rows` of an update whose images are `indices`."""
        labels = self.reader.images.labels
        if mixes is None:
            return self._load_augmented(indices[rows], uniforms[rows]), labels[indices[rows]]
        # Images 2k and 2k+1 of an update are mixed together, so at most two partners lie outside this micro-batch.
        partners = np.minimum(rows ^ 1, len(indices) - 1)
        needed = np.union1d(rows, partners)
        pixels = self._load_augmented(indices[needed], uniforms[needed])
        params, pairs = MixParams.of(mixes[rows], *pixels.shape[1:3]), (rows - needed[0], partners - needed[0])
        mixed = self.on_device.mix(pixels, *pairs, params) if self.on_device else params.apply(pixels, *pairs)
        return mixed, (labels[indices[rows]], labels[indices[partners]], params.weights)

    def _load_augmented(self, indices: Indices, uniforms: NDArray[np.float64]) -> Any:
        """Return images that are cropped, distorted, shifted and flipped, in that order."""
        remaining = self.augmentation
        if isinstance(self.reader, CropReader):
            # With no augmentation between the crop and the flip, do both at once, which saves copies of the batch.
            flip_early = remaining.flip and not (remaining.shift or self.distortion or self.on_device)
            pixels = self.reader.crops(indices, uniforms, remaining.flip_mask(uniforms) & flip_early)
            remaining = replace(remaining, flip=False) if flip_early else remaining
        else:
            pixels = self.reader.read(indices)
        if self.distortion:
            pixels = self.distortion.apply(pixels, uniforms[:, augment.UNIFORMS_PER_IMAGE :], self.reader.pool)
        if self.on_device:
            return self.on_device.shift_and_flip(pixels, remaining, uniforms)
        return remaining.apply(pixels, uniforms)
