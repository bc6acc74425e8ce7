"""Augmentation of whole uint8 batches.

It is NumPy because it runs on the infeed's thread, where torch would start a second team of threads to
compete with the step's.
"""

from dataclasses import dataclass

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

    def apply(self, pixels: NDArray[np.uint8], draws: NDArray[np.float64]) -> NDArray[np.uint8]:
        """Shift and flip images of shape [N, height, width, channels]. Pixels that shift in are black."""
        if self.shift:
            margin = (self.shift, self.shift)
            padded = np.pad(pixels, ((0, 0), margin, margin, (0, 0)))
            windows = sliding_window_view(padded, pixels.shape[1:], axis=(1, 2, 3))
            tops, lefts = (draws[:, 4:6] * (2 * self.shift + 1)).astype(int).T
            pixels = windows[np.arange(len(pixels)), tops, lefts, 0]
        if self.flip:
            mirrored = draws[:, 6] < 0.5
            pixels = pixels.copy()
            pixels[mirrored] = pixels[mirrored, :, ::-1]
        return pixels

    def draw_mixes(self, generator: np.random.Generator, count: int) -> NDArray[np.float64]:
        """Return for each image whether it is cut, the share that stays its own, and the centre of the cut."""
        cut = generator.random(count) < (0.5 if self.mixup and self.cutmix else bool(self.cutmix))
        alpha = np.where(cut, self.cutmix, self.mixup)
        share = generator.beta(alpha, alpha)
        # A blend stays mostly its own image. Otherwise both of a pair could come out as the same one.
        return np.column_stack([cut, np.where(cut, share, np.maximum(share, 1 - share)), generator.random((count, 2))])


def mix(
    pixels: NDArray[np.uint8], partners: NDArray[np.uint8], draws: NDArray[np.float64]
) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Blend each image with its partner, or paste a box of the partner in. Also return the share left of each."""
    mixed, shares = pixels.copy(), draws[:, 1].astype(np.float32)
    sides = np.array(pixels.shape[1:3])
    for index, (cut, share, *centre) in enumerate(draws):
        if cut:
            corners = sides * (centre + np.sqrt(1 - share) * np.array([[-0.5], [0.5]]))
            (top, left), (bottom, right) = corners.round().clip(0, sides).astype(int)
            mixed[index, top:bottom, left:right] = partners[index, top:bottom, left:right]
            shares[index] = 1 - (bottom - top) * (right - left) / sides.prod()
        else:
            mixed[index] = np.rint(shares[index] * pixels[index] + (1 - shares[index]) * partners[index])
    return mixed, shares
