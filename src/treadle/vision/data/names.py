"""What the names of files, sets and classes mean, in every format."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from treadle.errors import InputError, nearest

# Whole words of a name, as in `train`, `training_set`, `TrainSet` and `seg_test`. Earlier ones are preferred.
TRAINING = ("train", "training")
VALIDATION = ("val", "valid", "validation", "dev")
TEST = ("test", "testing")
SETS = TRAINING + VALIDATION + TEST
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"),
)
_SET_SUFFIX = re.compile(r"(?<=.)(dataset|set|data|images)$")
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def words(name: str) -> list[str]:
    return [_SET_SUFFIX.sub("", word) for word in re.findall("[a-z]+", name.lower())]


def without_sets(name: str) -> list[str]:
    return [word for word in words(name) if word not in SETS]


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def heading(text: str) -> str:
    """Return the letters and digits of a column's heading."""
    return re.sub(r"[\W_]", "", text.lower())


def sets_of(paths: Sequence[Path], root: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the training, validation and test files. If none is named for training, all the unnamed ones are.

    Files in different folders go by the folder's name. A word that all share, as in `training-val-0`, says nothing.
    """
    together = len({path.parent for path in paths}) == 1
    found = {path: set(words(path.name if together or path.parent == root else path.parent.name)) for path in paths}
    shared = set.intersection(*found.values()) if found else set()
    sets = {path: next((word for word in SETS if word in own - shared), "") for path, own in found.items()}

    def named(*choices: str) -> list[Path]:
        return [path for path in paths if sets[path] in choices]

    validation, test = (next(filter(None, map(named, choices)), []) for choices in (VALIDATION, TEST))
    if training := named(*TRAINING) or named(""):
        return training, validation, test
    return (validation, [], test) if validation else (test, [], [])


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
