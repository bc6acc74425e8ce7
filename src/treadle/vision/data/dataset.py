"""Labelled images, whatever format they came in."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data.known import Shape

SMALL = 64
"""Images with no side longer than this are used at their own size."""
PHOTO_SHAPE = (224, 224, 3)


@dataclass(frozen=True)
class Images:
    items: NDArray[Any]
    """uint8 pixels of shape [N, height, width, channels], or N file names."""
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, chosen: NDArray[np.bool_]) -> "Images":
        return Images(self.items[chosen], self.labels[chosen])


@dataclass(frozen=True)
class Dataset:
    description: str
    class_names: tuple[str, ...]
    shape: Shape
    """The input shape that suits these images."""
    training: Images
    validation: Images | None
    notes: tuple[str, ...] = ()
    """What the user should know about how the files were understood."""

    def hold_out(self, share: float, seed: int) -> "Dataset":
        """Move `share` of each class to validation. A class of two or more images keeps one on each side."""
        labels = self.training.labels
        order = np.random.default_rng([seed, *b"split"]).permutation(len(labels))
        by_class = order[np.argsort(labels[order], kind="stable")]
        held = np.zeros(len(labels), bool)
        for members in np.split(by_class, np.cumsum(np.bincount(labels))[:-1]):
            held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        if not held.any():
            raise InputError("every class has one image, so none can be held out; pass --validation false")
        note = f"there is no validation set, so {held.sum():,} training images are held out"
        training, validation = self.training.select(~held), self.training.select(held)
        return replace(self, training=training, validation=validation, notes=(*self.notes, note))

    def fingerprint(self) -> str:
        """Changes when the classes do, or the number of images in any of them."""
        return hashlib.sha256(ascii(self.class_names).encode() + self.training.labels.tobytes()).hexdigest()
