"""Labelled images, whatever format they came in."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data.known import Shape
from treadle.vision.data.sampling import balanced_order

SMALL = 64
"""Images with no side longer than this are used at their own size."""
PHOTO_SHAPE = (224, 224, 3)
WHITE_16_BIT = 65535
"""The value that is white in a 16-bit image, unless a set uses fewer of the bits."""
_LEAST_VALIDATION = 100

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


@dataclass(frozen=True, slots=True)
class Packed(ABC):
    """An encoded image inside a shard. Its `str` names it for the user."""

    shard: str
    offset: int
    size: int

    @abstractmethod
    def read(self) -> tuple[bytes, Sequence[Box]]:
        """Return the image file, and the boxes around its objects as shares of its sides."""

    def stored(self) -> bytes:
        with open(self.shard, "rb", buffering=0) as file:  # noqa: PTH123
            return os.pread(file.fileno(), self.size, self.offset)


Item = NDArray[np.uint8] | str | Packed
"""One image: its pixels, the name of its file, or its place in a shard."""


@dataclass(frozen=True)
class Images:
    items: NDArray[Any]
    """uint8 pixels of shape [N, height, width, channels], or N other items."""
    labels: NDArray[np.int64]
    rows: NDArray[np.int64] | None = None
    """The item of each label, if this is a selection. The items may be a mapped file, which is not to be copied."""

    @classmethod
    def of(cls, items: Sequence[str | Packed], labels: Sequence[int]) -> "Images":
        return cls(np.fromiter(items, object, len(items)), np.array(labels, np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def encoded(self) -> bool:
        return self.items.ndim == 1

    def take(self, indices: Any) -> Any:
        return self.items[indices if self.rows is None else self.rows[indices]]

    def name(self, index: int) -> str:
        return str(self.take(index)) if self.encoded else f"image {index if self.rows is None else self.rows[index]}"

    def select(self, chosen: NDArray[np.bool_] | NDArray[np.int64]) -> "Images":
        """Take a mask, or indices."""
        rows = np.arange(len(self)) if self.rows is None else self.rows
        return Images(self.items, self.labels[chosen], rows[chosen])


class Skipped(NamedTuple):
    """An unreadable image."""

    name: str
    label: str
    cause: str


@dataclass(frozen=True)
class Dataset:
    description: str
    class_names: tuple[str, ...]
    training: Images
    validation: Images | None
    notes: tuple[str, ...] = ()
    """What the user should know about how the files were understood."""
    shape: Shape = PHOTO_SHAPE
    """The input shape that suits these images."""
    skipped: tuple[Skipped, ...] = ()
    test: Images | None = None
    places: Mapping[str, str] = field(default_factory=dict)
    """Where the sets `train`, `validation` and `test` were found, as in `val/` or `test.csv`."""
    root: Path | None = None
    """The folder that the images' paths are given from."""
    white_level: int = WHITE_16_BIT

    def noting(self, note: str) -> "Dataset":
        return replace(self, notes=(*self.notes, note))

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
        split = replace(self, training=self.training.select(~held), validation=self.training.select(held))
        return split.noting(f"there is no validation set, so {held.sum():,} training images are held out")

    def limited(self, count: int, seed: int) -> "Dataset":
        """Keep a balanced sample of `count` training images, and a quarter as many of the validation images."""
        data, count = self, max(count, 2 * len(self.class_names))
        if count < len(self.training):
            data = replace(
                data, training=self.training.select(np.sort(balanced_order(self.training.labels, seed)[:count]))
            )
            data = data.noting(f"a balanced sample of the {len(self.training):,} training images is used")
        if self.validation and (count := max(count // 4, _LEAST_VALIDATION)) < len(self.validation):
            chosen = np.random.default_rng([seed, *b"sample"]).choice(len(self.validation), count, replace=False)
            data = replace(data, validation=self.validation.select(np.sort(chosen)))
            data = data.noting(f"a random sample of the {len(self.validation):,} validation images is used")
        return data

    def fingerprint(self) -> str:
        """Changes when the classes do, or the number of images in any of them."""
        return hashlib.sha256(ascii(self.class_names).encode() + self.training.labels.tobytes()).hexdigest()
