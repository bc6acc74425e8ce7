"""Shifts, flips, mixup and CutMix of whole uint8 batches, in NumPy. `augment_torch.py` does the same on a GPU.

This runs on the infeed thread, where torch would start a second OpenMP thread pool that competes with training.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]
UNIFORMS_PER_IMAGE = 7
"""Random numbers in [0, 1) for each image: four for the crop, two for the shift and one for the flip."""
MixedTarget = tuple[Indices, Indices, NDArray[np.float32]]
"""The target of a mixup or CutMix batch: each image's label, its partner's label, and its own label's weight."""


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    shift: int = 0
    crop_area: float = 1.0
    """The smallest random crop, as a fraction of the area. `crops.py` applies it, since it needs the full image."""
    crop_cover: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def shift_offsets(self, uniforms: NDArray[np.float64]) -> Indices:
        """Return each shifted window's top and left, in an image that is padded by `shift` on every side."""
        return (uniforms[:, 4:6] * (2 * self.shift + 1)).astype(np.int64).T

    def flip_mask(self, uniforms: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (uniforms[:, 6] < 0.5) & self.flip

    def apply(self, pixels: Pixels, uniforms: NDArray[np.float64]) -> Pixels:
        """Shift and flip images of shape [N, height, width, channels]. Pixels that shift in are black."""
        if self.shift:
            margin = (self.shift, self.shift)
            padded = np.pad(pixels, ((0, 0), margin, margin, (0, 0)))
            windows = sliding_window_view(padded, pixels.shape[1:], axis=(1, 2, 3))
            pixels = windows[np.arange(len(pixels)), *self.shift_offsets(uniforms), 0]
        if self.flip:
            mask, pixels = self.flip_mask(uniforms), pixels.copy()
            selected = pixels[mask]
            flipped = np.empty_like(selected)
            for channel in range(pixels.shape[3]):  # Faster: NumPy's inner loop then spans a row, not one pixel.
                flipped[..., channel] = selected[:, :, ::-1, channel]
            pixels[mask] = flipped
        return pixels

    def sample_mixes(self, generator: "np.random.Generator", count: int) -> NDArray[np.float64]:
        """Return a row for each image: 1 for CutMix or 0 for mixup, its own weight, and the CutMix box's centre."""
        is_cutmix = generator.random(count) < (0.5 if self.mixup and self.cutmix else bool(self.cutmix))
        alpha = np.where(is_cutmix, self.cutmix, self.mixup)
        weight = generator.beta(alpha, alpha)
        # In mixup, an image's own weight is at least 0.5. Otherwise both images of a pair could come out alike.
        weight = np.where(is_cutmix, weight, np.maximum(weight, 1 - weight))
        return np.column_stack([is_cutmix, weight, generator.random((count, 2))])


class MixParams(NamedTuple):
    """How each image is mixed with its partner: blended (mixup), or with a box of the partner pasted in (CutMix)."""

    is_cutmix: NDArray[np.bool_]
    starts: Indices
    """The top and left of each CutMix box. The box is empty for mixup."""
    ends: Indices
    weights: NDArray[np.float32]
    """The fraction of each mixed image that comes from the image itself."""

    @classmethod
    def of(cls, samples: NDArray[np.float64], height: int, width: int) -> "MixParams":
        is_cutmix, sides = samples[:, 0] > 0, np.array([height, width])
        half = np.where(is_cutmix, np.sqrt(1 - samples[:, 1]) / 2, 0)[:, None]
        starts, ends = ((sides * (samples[:, 2:] + x)).round().clip(0, sides).astype(int) for x in (-half, half))
        weights = np.where(is_cutmix, 1 - (ends - starts).prod(1) / sides.prod(), samples[:, 1])
        return cls(is_cutmix, starts, ends, weights.astype(np.float32))

    def apply(self, pixels: Pixels, rows: Indices, partners: Indices) -> Pixels:
        """Return `pixels[rows]`, each mixed with the corresponding image of `pixels[partners]`."""
        mixed = pixels[rows]
        for image, partner, is_cutmix, (top, left), (bottom, right), weight in zip(mixed, partners, *self, strict=True):
            if is_cutmix:
                image[top:bottom, left:right] = pixels[partner, top:bottom, left:right]
            else:
                image[:] = np.rint(weight * image + (1 - weight) * pixels[partner])
        return mixed
