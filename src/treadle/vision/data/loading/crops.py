"""Random crops of decoded images, resized to the model's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image

from treadle.vision.data.dataset import Box, Item
from treadle.vision.data.loading import jpeg
from treadle.vision.data.loading.decode import View

_MAX_ASPECT = 4 / 3
_TRIES = 100
_WHOLE = (0.0, 0.0, 1.0, 1.0)
# For these torch has Pillow's antialiasing filter in vector instructions, which is five times as fast.
_VECTORISED = ("bilinear", "bicubic")


class Source(NamedTuple):
    """What every crop of one image is cut from."""

    pixels: NDArray[np.uint8]
    objects: Sequence[Box]


@dataclass(frozen=True)
class RandomCrop:
    view: View
    least_area: float
    cover: float = 0.0
    """The share of an annotated object, or of the image if it has none, that a crop must hold."""

    def source(self, item: Item) -> Source:
        """Decode an image, with enough pixels for its smallest crop.

        The size does not depend on the crop that is drawn, so a cached image gives the same bits as a fresh one.
        """
        least_side = math.ceil(max(self.view.shape[:2]) / math.sqrt(self.least_area))
        if self.view.shape[2] == 3 and not isinstance(item, np.ndarray) and (found := jpeg.load(item, least_side)):
            return Source(*found)
        image, objects = self.view.load(item, least_side)
        return Source(np.array(image).reshape(image.height, image.width, -1), objects)

    def cut(self, source: Source, draws: Sequence[float], *, mirrored: bool = False) -> NDArray[np.uint8]:
        """Return a box whose area, proportions and place come from four uniform draws."""
        left, top, right, bottom = self._box(source, draws)
        part, (height, width, channels) = source.pixels[top:bottom, left:right], self.view.shape
        if self.view.interpolation in _VECTORISED and self.view.resize_mode != "pad":
            # With the stride of 0 that NumPy gives a new axis, torch would not see that channels come last.
            planes = torch.from_numpy(part)[None].permute(0, 3, 1, 2)
            planes = F.interpolate(planes, (height, width), mode=self.view.interpolation, antialias=True)
            return (planes.flip(3) if mirrored else planes).numpy()[0].transpose(1, 2, 0)
        pixels = self.view.resize(Image.fromarray(part[..., 0] if channels == 1 else part))
        return pixels[:, ::-1] if mirrored else pixels

    def _box(self, source: Source, draws: Sequence[float]) -> tuple[int, int, int, int]:
        """Draw again until the box covers enough, or else take the whole image."""
        height, width, _ = source.pixels.shape
        proportions = self.view.shape[1] / self.view.shape[0] if self.view.resize_mode == "crop" else width / height
        for tried in range(_TRIES):
            area = width * height * (self.least_area + (1 - self.least_area) * draws[0])
            aspect = proportions * _MAX_ASPECT ** (2 * draws[1] - 1)
            across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
            fit = min(1, width / across, height / down)
            (left, right), (top, bottom) = _span(across * fit, width, draws[2]), _span(down * fit, height, draws[3])
            shares = left / width, top / height, right / width, bottom / height
            if not self.cover or any(_covered(thing, shares) >= self.cover for thing in source.objects or [_WHOLE]):
                return left, top, right, bottom
            draws = np.random.default_rng([tried, *(int(draw * 2**32) for draw in draws[:4])]).random(4).tolist()
        return 0, 0, width, height


def _span(length: float, side: int, draw: float) -> tuple[int, int]:
    """Return the ends of a run of whole pixels. Each place that fits is as likely as another."""
    pixels = max(round(length), 1)
    start = min(int(draw * (side - pixels + 1)), side - pixels)
    return start, start + pixels


def _covered(thing: Box, box: Box) -> float:
    """Return the share of `thing` that lies in `box`."""
    share = 1.0
    for axis in range(2):
        low, high = thing[axis], thing[axis + 2]
        share *= max(min(high, box[axis + 2]) - max(low, box[axis]), 0) / max(high - low, 1e-9)
    return share
