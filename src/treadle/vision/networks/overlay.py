"""Draws a heat map over its image."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

_MIN_SIDE = 128
_OPACITY = 0.75
_COLOURS = {"black": "#1a0a50", "mid": "#e0381a", "white": "#fff23c"}


def to_image(pixels: NDArray[np.uint8]) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def overlay(pixels: NDArray[np.uint8], heat: NDArray[np.float32]) -> Image.Image:
    """Return the image in dim grey, and in red to yellow where `heat` nears 1. A tiny image is enlarged."""
    image = to_image(pixels).convert("L").point(lambda level: 0.7 * level)
    image = ImageOps.scale(image, max(_MIN_SIDE // max(image.size), 1), Image.Resampling.NEAREST).convert("RGB")
    levels = Image.fromarray((255 * heat).astype(np.uint8)).resize(image.size, Image.Resampling.BICUBIC)
    opacity = levels.point(lambda level: _OPACITY * min(2 * level, 255))
    return Image.composite(ImageOps.colorize(levels, **_COLOURS), image, opacity)  # type: ignore[arg-type]
