"""Augmentation of whole uint8 batches.

It is NumPy because it runs on the infeed's thread, where torch would start a second team of threads to
compete with the step's. `on_device.py` does the same on a GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

DRAWS = 7
"""Uniform draws for each image: four for the crop, two for the shift and one for the flip."""
Mixed = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]
"""The target of mixed images: their own labels, their partners', and the share that is their own."""


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    shift: int = 0
    crop_area: float = 1.0
    """Cropping needs the full image, so it is done while decoding."""
    crop_cover: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def corners(self, draws: NDArray[np.float64]) -> NDArray[np.int64]:
        """Return the tops and the lefts of the shifted images, within images that have a margin of `shift`."""
        return (draws[:, 4:6] * (2 * self.shift + 1)).astype(np.int64).T

    def mirrored(self, draws: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (draws[:, 6] < 0.5) & self.flip

    def apply(self, pixels: NDArray[np.uint8], draws: NDArray[np.float64]) -> NDArray[np.uint8]:
        """Shift and flip images of shape [N, height, width, channels]. Pixels that shift in are black."""
        if self.shift:
            margin = (self.shift, self.shift)
            padded = np.pad(pixels, ((0, 0), margin, margin, (0, 0)))
            windows = sliding_window_view(padded, pixels.shape[1:], axis=(1, 2, 3))
            pixels = windows[np.arange(len(pixels)), *self.corners(draws), 0]
        if self.flip:
            mirrored, pixels = self.mirrored(draws), pixels.copy()
            chosen = pixels[mirrored]
            flipped = np.empty_like(chosen)
            for channel in range(pixels.shape[3]):  # Otherwise NumPy's inner loop would be one pixel long.
                flipped[..., channel] = chosen[:, :, ::-1, channel]
            pixels[mirrored] = flipped
        return pixels

    def draw_mixes(self, generator: np.random.Generator, count: int) -> NDArray[np.float64]:
        """Return for each image whether it is cut, the share that stays its own, and the centre of the cut."""
        cut = generator.random(count) < (0.5 if self.mixup and self.cutmix else bool(self.cutmix))
        alpha = np.where(cut, self.cutmix, self.mixup)
        share = generator.beta(alpha, alpha)
        # A blend stays mostly its own image. Otherwise both of a pair could come out as the same one.
        return np.column_stack([cut, np.where(cut, share, np.maximum(share, 1 - share)), generator.random((count, 2))])


class Mixes(NamedTuple):
    """How each image is mixed with its partner: blended, or with a box of the partner pasted in."""

    cut: NDArray[np.bool_]
    starts: NDArray[np.int64]
    """The top and left of each box. A blend's box is empty."""
    ends: NDArray[np.int64]
    shares: NDArray[np.float32]
    """How much of each image is left."""

    @classmethod
    def of(cls, draws: NDArray[np.float64], height: int, width: int) -> "Mixes":
        cut, sides = draws[:, 0] > 0, np.array([height, width])
        reach = np.where(cut, np.sqrt(1 - draws[:, 1]) / 2, 0)[:, None]
        starts, ends = ((sides * (draws[:, 2:] + way)).round().clip(0, sides).astype(int) for way in (-reach, reach))
        shares = np.where(cut, 1 - (ends - starts).prod(1) / sides.prod(), draws[:, 1])
        return cls(cut, starts, ends, shares.astype(np.float32))

    def apply(
        self, pixels: NDArray[np.uint8], own: NDArray[np.int64], partners: NDArray[np.int64]
    ) -> NDArray[np.uint8]:
        """Return the images at the places `own`, each mixed with the one at its place in `partners`."""
        mixed = pixels[own]
        for image, partner, cut, (top, left), (bottom, right), share in zip(mixed, partners, *self, strict=True):
            if cut:
                image[top:bottom, left:right] = pixels[partner, top:bottom, left:right]
            else:
                image[:] = np.rint(share * image + (1 - share) * pixels[partner])
        return mixed
