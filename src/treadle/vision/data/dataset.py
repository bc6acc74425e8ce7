"""`Dataset` and `ImageSet`: the format-independent index of labelled images that every reader returns."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data.catalog import Shape
from treadle.vision.data.names import slashed

DEFAULT_SHAPE = (224, 224, 3)
WHITE_16_BIT = 65535
"""The default white level of 16-bit images. See `loading/white_level.py` for datasets that use fewer bits."""
SETS = ("train", "validation", "test")
NO_GROUP = -1
"""The group number of an image that is not known to belong with any other."""

TaskName = Literal["single-label", "multi-label", "regression"]
TASKS: tuple[TaskName, ...] = get_args(TaskName)

Labels = NDArray[Any]
"""By task: int64 class indices [N], uint8 0/1 [N, labels], or float64 [N, targets] in the user's own units."""

Digests = NDArray[np.uint64]
"""For each image, the XXH3 hash of its file, or of its pixels if it has no file."""

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


def is_small(shape: Sequence[int]) -> bool:
    """Whether neither side is over 64 pixels. A dataset of such images trains at its own size by default."""
    return max(shape[:2]) <= 64


def differ(labels: Labels, others: Labels) -> NDArray[np.bool_]:
    """Return which images have another label in `others`."""
    return np.asarray((labels != others).any(tuple(range(1, labels.ndim))))


@dataclass(frozen=True, slots=True)
class ShardItem(ABC):
    """The byte range of one encoded image in a shard, such as a tar file. `str()` gives its name for messages."""

    shard: str
    offset: int
    size: int

    @abstractmethod
    def read(self) -> tuple[bytes, Sequence[Box]]:
        """Return the encoded image, and its objects' bounding boxes as fractions of its width and height."""

    def raw_bytes(self) -> bytes:
        with open(self.shard, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(self.offset)
            return file.read(self.size)


Item = NDArray[np.uint8] | str | ShardItem
"""One image: a pixel array, a file path, or a byte range in a shard."""


class LabelVersions(NamedTuple):
    """The labels of a set that has corrections."""

    read: Labels
    """As the dataset has them."""
    accepted: Labels
    """With the changes that the user has accepted. Images are scored against these."""
    suggested: Labels
    """With the unreviewed suggestions too. Models train on these."""


@dataclass(frozen=True)
class ImageSet:
    items: NDArray[Any]
    """uint8 pixels of shape [N, height, width, channels], or an object array of N paths or `ShardItem`s."""
    labels: Labels
    rows: NDArray[np.int64] | None = None
    """After `select`, each label's index in `items`. This avoids copying `items`, which may be memory-mapped."""
    known_digests: Digests | None = None
    groups: NDArray[np.int64] | None = None
    """A number for each image's patient, plant or video. The numbers are comparable between a dataset's sets."""
    known_copy_keys: Digests | None = None
    versions: LabelVersions | None = None

    @classmethod
    def from_items(cls, items: Sequence[str | ShardItem], labels: Sequence[int]) -> "ImageSet":
        return cls(np.fromiter(items, object, len(items)), np.array(labels, np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_encoded(self) -> bool:
        return self.items.ndim == 1

    @property
    def digests(self) -> Digests:
        assert self.known_digests is not None, "call splits.identity.with_digests() first"
        return self.known_digests

    @property
    def copy_keys(self) -> Digests:
        """A digest that each image shares with its copies, and with its near copies if they have been looked for."""
        return self.digests if self.known_copy_keys is None else self.known_copy_keys

    def for_training(self) -> "ImageSet":
        return replace(self, labels=self.versions.suggested) if self.versions else self

    def for_scoring(self) -> "ImageSet":
        return replace(self, labels=self.versions.accepted) if self.versions else self

    def take(self, indices: Any) -> Any:
        return self.items[indices if self.rows is None else self.rows[indices]]

    def name(self, index: int) -> str:
        return str(self.take(index)) if self.is_encoded else f"image {index if self.rows is None else self.rows[index]}"

    def names(self) -> Iterator[str]:
        return map(str, self.take(slice(None))) if self.is_encoded else map(self.name, range(len(self)))

    def select(self, selection: NDArray[np.bool_] | NDArray[np.int64]) -> "ImageSet":
        rows = np.arange(len(self)) if self.rows is None else self.rows
        digests = None if self.known_digests is None else self.known_digests[selection]
        groups = None if self.groups is None else self.groups[selection]
        keys = None if self.known_copy_keys is None else self.known_copy_keys[selection]
        versions = self.versions and LabelVersions(*(labels[selection] for labels in self.versions))
        return ImageSet(self.items, self.labels[selection], rows[selection], digests, groups, keys, versions)


class UnlabelledTestSet(InputError):
    """The test set has no labels, which is common. `Dataset.with_test` drops such a set instead of failing."""


class SkippedImage(NamedTuple):
    """An image that `--skip-unreadable` left out."""

    name: str
    label: str
    cause: str


@dataclass(frozen=True)
class Dataset:
    description: str
    class_names: tuple[str, ...]
    """The names of the model's outputs: the classes, the labels or the target columns."""
    training: ImageSet
    validation: ImageSet | None
    notes: tuple[str, ...] = ()
    """Remarks for the user on how the files were interpreted, such as which were ignored."""
    shape: Shape = DEFAULT_SHAPE
    """The default model input shape for these images."""
    skipped: tuple[SkippedImage, ...] = ()
    test: ImageSet | None = None
    places: Mapping[str, str] = field(default_factory=dict)
    """Where the sets `train`, `validation` and `test` were found, as in `val/` or `test.csv`."""
    root: Path | None = None
    """The folder that image paths are relative to in split.csv."""
    white_level: int = WHITE_16_BIT
    task: TaskName = "single-label"
    group_names: Mapping[int, str] = field(default_factory=dict)
    to_srgb: bool = True
    """Whether embedded colour profiles are applied. False for a run that began before treadle did so."""

    def label_text(self, label: Any) -> str:
        """Write one image's label as text: its class, or its labels or numbers with semicolons between them."""
        if self.task == "regression":
            return ";".join(f"{value:.15g}" for value in label)
        return ";".join(self.class_names[i] for i in (np.flatnonzero(label) if self.task == "multi-label" else [label]))

    def relative_name(self, name: str) -> str:
        return slashed(name).replace(slashed(f"{self.root}/"), "", 1)

    def paths(self, set_name: str) -> Iterator[str]:
        """Name a set's images as split.csv does: by their paths from `root`, or else by their positions."""
        images = self.sets[set_name]
        if images.is_encoded:
            return map(self.relative_name, images.names())
        return (f"{name} of {self.location(set_name)}" for name in images.names())

    def with_note(self, note: str) -> "Dataset":
        return replace(self, notes=(*self.notes, note))

    def with_ignored(self, paths: Sequence[object], reason: str) -> "Dataset":
        """Add a note that these files or folders are not used, if there are any."""
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        return self.with_note(f"not using {paths[0]}{more}: {reason}") if paths else self

    def with_sets(self, sets: Mapping[str, ImageSet]) -> "Dataset":
        return replace(self, training=sets["train"], validation=sets.get("validation"), test=sets.get("test"))

    def with_validation(self, location: str, images: ImageSet) -> "Dataset":
        return replace(self, validation=images, places={**self.places, "validation": location})

    def with_test(self, location: str, read: Callable[[], ImageSet], *, optional: bool = False) -> "Dataset":
        """Add the test set that `read` returns, or a note on why it is unusable."""
        try:
            return replace(self, test=read(), places={**self.places, "test": location})
        except (InputError, OSError) as error:
            # Fail only if a labelled test set is the only held-out data.
            if self.validation is None and not optional and not isinstance(error, UnlabelledTestSet):
                raise
            places = {name: text for name, text in self.places.items() if name != "test"}
            return replace(self, test=None, places=places).with_note(f"the test set, {location}, is not used: {error}")

    @property
    def sets(self) -> dict[str, ImageSet]:
        return {name: x for name, x in zip(SETS, (self.training, self.validation, self.test), strict=True) if x}

    def location(self, name: str) -> str:
        return self.places.get(name, f"the {name} set")

    def labels_fingerprint(self) -> str:
        """Hash the class names and the training labels. Checkpoints store this hash."""
        return hashlib.sha256(ascii(self.class_names).encode() + self.training.labels.tobytes()).hexdigest()

    def fingerprint(self) -> str:
        """Hash the class names, and every image's content, label, group, position and set."""
        digest = hashlib.sha256(ascii(self.class_names).encode())
        for name, images in self.sets.items():
            digest.update(name.encode() + images.digests.tobytes() + images.labels.tobytes())
            digest.update(b"" if images.groups is None else images.groups.tobytes())
            digest.update(images.copy_keys[images.copy_keys != images.digests].tobytes())
        return digest.hexdigest()
