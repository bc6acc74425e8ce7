"""Shifts, flips, mixup and CutMix on the training device, giving exactly the pixels of `augment.py`.

All indices and weights are computed on the host, so nothing here synchronizes with the device.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from treadle.vision.data.loading.augment import Augmentation, Indices, MixParams, Pixels


@dataclass(frozen=True)
class DeviceAugmenter:
    device: torch.device

    def shift_and_flip(self, pixels: Pixels, augmentation: Augmentation, uniforms: NDArray[np.float64]) -> Tensor:
        """Send images of shape [N, height, width, channels] to the device, and shift and flip them there."""
        images, (_, height, width, _) = self._to_device(pixels), pixels.shape
        tops, lefts = augmentation.shift_offsets(uniforms)
        if augmentation.shift:
            padded = F.pad(images, (0, 0, *[augmentation.shift] * 4))
            images = self._gather(padded, 1, tops[:, None] + np.arange(height))
        if augmentation.shift or augmentation.flip:
            columns = lefts[:, None] + np.arange(width)
            columns = np.where(augmentation.flip_mask(uniforms)[:, None], columns[:, ::-1], columns)
            images = self._gather(images, 2, columns)
        return images

    def mix(self, images: Tensor, indices: Indices, partners: Indices, mixes: MixParams) -> Tensor:
        """Return `images[indices]`, each mixed with the corresponding image of `images[partners]`."""
        rows, columns = (
            self._to_device((mixes.starts[:, [axis]] <= positions) & (positions < mixes.ends[:, [axis]]))
            for axis, positions in enumerate(map(np.arange, images.shape[1:3]))
        )
        # CutMix is computed as a blend with weight 0 inside the box and 1 outside, which is exact.
        outside = ~(rows[:, :, None] & columns[:, None, :])
        weights = self._to_device(np.where(mixes.is_cutmix, np.float32(1), mixes.weights))
        weights = (weights[:, None, None] * outside)[..., None]
        first, second = (images.index_select(0, self._to_device(positions)) for positions in (indices, partners))
        return (weights * first + (1 - weights) * second).round_().to(torch.uint8)

    def _gather(self, images: Tensor, axis: int, positions: Indices) -> Tensor:
        """Select different rows or columns from each image. Advanced indexing would store an index per pixel."""
        shape = list(images.shape)
        shape[axis] = positions.shape[1]
        return images.gather(axis, self._to_device(np.expand_dims(positions, (3 - axis, 3))).expand(shape))

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":  # A copy from pageable memory may synchronize with the device.
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)
