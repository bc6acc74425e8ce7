"""What the names of files, sets and classes mean, in every format."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from treadle.errors import InputError, nearest

# Whole words of a name, as in `train`, `training_set` and `seg_test`. Earlier ones are preferred.
TRAINING = ("train", "training")
VALIDATION = ("val", "valid", "validation", "dev", "test", "testing")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"),
)
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r")


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_visible(path.name) and path.is_file())


def sets_of(paths: Sequence[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """Return the files to train on and to validate on. If none is named for training, all the unnamed ones are."""

    def named(word: str) -> list[Path]:
        return [path for path in paths if word in words(str(path.relative_to(root)))]

    training = [path for word in TRAINING for path in named(word)]
    validations = [[path for path in named(word) if path not in training] for word in VALIDATION]
    training = training or [path for path in paths if not any(path in others for others in validations)]
    validation = next(filter(None, validations), [])
    return (training, validation) if training else (validation, [])


def ordered(class_names: Iterable[str]) -> tuple[str, ...]:
    """Return the classes in the order of their numbers: sorted, and by value if all are whole numbers."""
    unique = sorted(set(class_names))
    return tuple(sorted(unique, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in unique) else unique)


class Numbers:
    """Looks up class numbers. Where no name is equal, letter case and the form of accents do not count."""

    def __init__(self, class_names: Sequence[str], owner: str = "the training set") -> None:
        self._names, self._owner = class_names, owner
        self._exact = {name: number for number, name in enumerate(class_names)}
        self._folded = {fold(name): number for name, number in self._exact.items()}

    def __call__(self, name: str, where: object) -> int:
        number = self._exact[name] if name in self._exact else self._folded.get(fold(name))
        if number is None:
            raise InputError(f"{where}: {name!r} is not a class of {self._owner}{nearest(name, self._names)}")
        return number
