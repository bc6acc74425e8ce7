"""Shifts, flips and mixes on the training device, with the very pixels that `augment.py` gives.

Everything that follows from the draws is worked out on the host, so nothing here waits for the device.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from treadle.vision.data.loading.augment import Augmentation, Mixes


@dataclass(frozen=True)
class OnDevice:
    device: torch.device

    def move(self, pixels: NDArray[np.uint8], augmentation: Augmentation, draws: NDArray[np.float64]) -> Tensor:
        """Send images of shape [N, height, width, channels] to the device, and shift and flip them there."""
        images, (_, height, width, _) = self._send(pixels), pixels.shape
        tops, lefts = augmentation.corners(draws)
        if augmentation.shift:
            images = self._pick(F.pad(images, (0, 0, *[augmentation.shift] * 4)), 1, tops[:, None] + np.arange(height))
        if augmentation.shift or augmentation.flip:
            columns = lefts[:, None] + np.arange(width)
            images = self._pick(images, 2, np.where(augmentation.mirrored(draws)[:, None], columns[:, ::-1], columns))
        return images

    def mix(self, images: Tensor, own: NDArray[np.int64], partners: NDArray[np.int64], mixes: Mixes) -> Tensor:
        """Return the images at the places `own`, each mixed with the one at its place in `partners`."""
        rows, columns = (
            self._send((mixes.starts[:, [axis]] <= places) & (places < mixes.ends[:, [axis]]))
            for axis, places in enumerate(map(np.arange, images.shape[1:3]))
        )
        # A pasted box is a blend with the weight 0 inside it and 1 outside, which is exact.
        outside = ~(rows[:, :, None] & columns[:, None, :])
        weights = (self._send(np.where(mixes.cut, np.float32(1), mixes.shares))[:, None, None] * outside)[..., None]
        first, second = (images.index_select(0, self._send(places)) for places in (own, partners))
        return (weights * first + (1 - weights) * second).round_().to(torch.uint8)

    def _pick(self, images: Tensor, axis: int, places: NDArray[np.int64]) -> Tensor:
        """Take each image's own rows or columns. Indexing would store an index for every pixel."""
        shape = list(images.shape)
        shape[axis] = places.shape[1]
        return images.gather(axis, self._send(np.expand_dims(places, (3 - axis, 3))).expand(shape))

    def _send(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":  # A copy from pageable memory may wait for the device.
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)
