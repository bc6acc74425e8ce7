"""Interprets the names of files, sets and classes, for every dataset format."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from treadle.errors import InputError, did_you_mean

# Matched against `words(name)`, as in `train`, `training_set`, `TrainSet` and `seg_test`. Earlier ones are preferred.
TRAINING = ("train", "training")
VALIDATION = ("val", "valid", "validation", "dev")
TEST = ("test", "testing")
SETS = TRAINING + VALIDATION + TEST
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm", *HEIC_SUFFIXES),
)
LIST_FOLDERS = ("meta", "metadata", "annotations", "annotation", "labels", "lists", "splits", "csv")
"""Folders that hold a dataset's lists, beside its images."""
_SET_SUFFIX = re.compile(r"(?<=.)(dataset|set|data|images)$")
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def slashed(path: str | Path) -> str:
    """Return a path with forward slashes, which Windows takes too, for code that splits it as text."""
    return str(path).replace(os.sep, "/")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def words(name: str) -> list[str]:
    """Split a name into lower-case words, without suffixes such as "set": `seg_TrainSet` gives seg and train."""
    return [_SET_SUFFIX.sub("", word) for word in re.findall("[a-z]+", name.lower())]


def set_word(name: str) -> str | None:
    """Return the word of `SETS` that a name consists of: train for `Train_Images`, but nothing for `test_tube`."""
    own = [word for word in words(name) if word not in ("set", "data", "dataset", "images", "image", "imgs", "img")]
    return own[0] if len(own) == 1 and own[0] in SETS else None


def set_of(name: str) -> str | None:
    """Return train, validation or test if a name has a word for that set."""
    own, kinds = words(name), {"train": TRAINING, "validation": VALIDATION, "test": TEST}
    return next((kind for kind, choices in kinds.items() if any(word in own for word in choices)), None)


def non_set_words(name: str) -> list[str]:
    return [word for word in words(name) if word not in SETS]


def casefold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def heading_key(text: str) -> str:
    """Reduce a column heading to its lower-case letters and digits, for matching."""
    return re.sub(r"[\W_]", "", text.lower())


def partition(set_words: Sequence[str], training_words: Sequence[str]) -> tuple[list[int], list[int], list[int]]:
    """Return the indices of the training, validation and test items. `set_words` has each one's set name, or "".

    If no item has one of `training_words`, the validation set, or else the test set, becomes the training set.
    """
    present = set(set_words)

    def indices(*wanted: str | None) -> list[int]:
        return [i for i, word in enumerate(set_words) if word in wanted] if present.intersection(wanted) else []

    validation, test = (indices(next((w for w in choices if w in present), None)) for choices in (VALIDATION, TEST))
    if training := indices(*training_words):
        return training, validation, test
    return (validation, [], test) if validation else (test, [], [])


def partition_files(paths: Sequence[Path], root: Path) -> list[list[Path]]:
    """Group files into training, validation and test by name. If none says "train", the unmarked ones are training.

    If the files are in several folders, the folders' names decide. A word that is in every name, like `training` in
    `training-val-0`, is ignored.
    """
    one_folder = len({path.parent for path in paths}) == 1
    path_words = [set(words(path.name if one_folder or path.parent == root else path.parent.name)) for path in paths]
    shared = set.intersection(*path_words) if paths else set()
    set_words = [next((word for word in SETS if word in each - shared), "") for each in path_words]
    training_words = TRAINING if any(word in TRAINING for word in set_words) else ("",)
    return [[paths[i] for i in indices] for indices in partition(set_words, training_words)]


def sort_classes(class_names: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct names in class-index order: numerically if all are integers, otherwise alphabetically."""
    unique = sorted(set(class_names))
    return tuple(sorted(unique, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in unique) else unique)


class ClassIndex:
    """Maps a class name to its index. Without an exact match, letter case and Unicode normalization are ignored."""

    def __init__(self, class_names: Sequence[str], owner: str = "the training set") -> None:
        self._names, self._owner = class_names, owner
        self._exact = {name: index for index, name in enumerate(class_names)}
        self._folded = {casefold(name): index for name, index in self._exact.items()}

    def __call__(self, name: str, where: object) -> int:
        index = self._exact[name] if name in self._exact else self._folded.get(casefold(name))
        if index is None:
            raise InputError(f"{where}: {name!r} is not a class of {self._owner}{did_you_mean(name, self._names)}")
        return index
