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


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    shift: int = 0
    crop_area: float = 1.0
    """Cropping needs the full image, so it is done while decoding."""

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
