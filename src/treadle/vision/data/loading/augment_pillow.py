"""Rotation, vertical flips and colour jitter, done by Pillow one image at a time on the decoding threads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps, ImageStat

from treadle.vision.data.loading.decode_pool import DecodePool

UNIFORMS_PER_IMAGE = 5
"""Random numbers in [0, 1) for each image: one for the flip, one for the angle and three for the colour."""
_ENHANCERS = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color


@dataclass(frozen=True)
class PillowAugmentation:
    vertical_flip: bool = False
    rotate: float = 0.0
    """The largest rotation, in degrees. The exposed corners are filled with the image's mean colour."""
    colour_jitter: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.vertical_flip or self.rotate or self.colour_jitter)

    def apply(self, pixels: NDArray[np.uint8], uniforms: NDArray[np.float64], pool: DecodePool) -> NDArray[np.uint8]:
        """Return new images of the same shape, [N, height, width, channels]."""
        result = np.empty_like(pixels)

        def distort(index: int) -> None:
            image = Image.fromarray(pixels[index, ..., 0] if pixels.shape[3] == 1 else pixels[index])
            result[index] = np.asarray(self._distort(image, *(2 * uniforms[index] - 1))).reshape(pixels.shape[1:])

        pool.for_each(distort, len(pixels))
        return result

    def _distort(self, image: Image.Image, flip: float, angle: float, *colour: float) -> Image.Image:
        """Distort one image. `flip`, `angle` and the three `colour` values are uniform in [-1, 1)."""
        if self.vertical_flip and flip < 0:
            image = ImageOps.flip(image)
        if self.rotate:
            fill = tuple(map(round, ImageStat.Stat(image).mean))
            image = image.rotate(angle * self.rotate, Image.Resampling.BILINEAR, fillcolor=fill)
        if self.colour_jitter:
            for enhancer, amount in zip(_ENHANCERS, colour, strict=True):
                image = enhancer(image).enhance(1 + amount * self.colour_jitter)
        return image
