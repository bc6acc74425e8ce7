"""Labelled images, whatever format they came in."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.catalog import Shape

SMALL = 64
"""Images with no side longer than this are used at their own size."""
PHOTO_SHAPE = (224, 224, 3)
WHITE_16_BIT = 65535
"""The value that is white in a 16-bit image, unless a set uses fewer of the bits."""
SETS = ("train", "validation", "test")

Digests = NDArray[np.uint64]
"""For each image, the XXH3 hash of its file, or of its pixels if it has no file."""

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
    known_digests: Digests | None = None

    @classmethod
    def of(cls, items: Sequence[str | Packed], labels: Sequence[int]) -> "Images":
        return cls(np.fromiter(items, object, len(items)), np.array(labels, np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def encoded(self) -> bool:
        return self.items.ndim == 1

    @property
    def digests(self) -> Digests:
        assert self.known_digests is not None, "identity.identified finds them"
        return self.known_digests

    def take(self, indices: Any) -> Any:
        return self.items[indices if self.rows is None else self.rows[indices]]

    def name(self, index: int) -> str:
        return str(self.take(index)) if self.encoded else f"image {index if self.rows is None else self.rows[index]}"

    def names(self) -> Iterator[str]:
        return map(str, self.take(slice(None))) if self.encoded else map(self.name, range(len(self)))

    def select(self, chosen: NDArray[np.bool_] | NDArray[np.int64]) -> "Images":
        """Take a mask, or indices."""
        rows = np.arange(len(self)) if self.rows is None else self.rows
        digests = None if self.known_digests is None else self.known_digests[chosen]
        return Images(self.items, self.labels[chosen], rows[chosen], digests)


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

    @property
    def sets(self) -> dict[str, Images]:
        """Those that it has."""
        return {name: x for name, x in zip(SETS, (self.training, self.validation, self.test), strict=True) if x}

    def place(self, name: str) -> str:
        return self.places.get(name, f"the {name} set")

    def labels_fingerprint(self) -> str:
        """Changes with the classes and the training labels. Checkpoints have it."""
        return hashlib.sha256(ascii(self.class_names).encode() + self.training.labels.tobytes()).hexdigest()

    def fingerprint(self) -> str:
        """Changes with the classes, and with the content, label, order or set of any image."""
        digest = hashlib.sha256(ascii(self.class_names).encode())
        for name, images in self.sets.items():
            digest.update(name.encode() + images.digests.tobytes() + images.labels.tobytes())
        return digest.hexdigest()
