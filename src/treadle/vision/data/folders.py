"""Class folders: one folder of images for each class, at the top or under train/."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from treadle.errors import InputError, nearest
from treadle.vision.data import decode
from treadle.vision.data.dataset import PHOTO_SHAPE, SMALL, Dataset, Images
from treadle.vision.data.known import Shape

# Whole words of a folder's name, as in `train`, `training_set` and `seg_test`. Earlier ones are preferred.
_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test", "testing")
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_PROBES = 10_000
"""Headers read from each set before training. A damaged file in a larger set is found when its turn comes."""


def load(root: Path) -> Dataset:
    training_root, validation_root = _find_sets(root)
    skipped: list[str] = []
    classes = {
        folder.name: _list(folder, skipped) for folder in _subfolders(training_root) if folder != validation_root
    }
    if not classes:
        raise InputError(f"{training_root} has no class folders or IDX files; put each class's images in a folder")
    for name, files in classes.items():
        if not files:
            raise InputError(f"{training_root / name} has no images")
    training = _labelled(list(enumerate(classes.values())))

    validation, notes = None, []
    if validation_root is not None:
        if not _subfolders(validation_root) and _list(validation_root, []):
            notes.append(f"{validation_root} has no class folders, so it is not used")
        else:
            validation = _load_validation(validation_root, list(classes), skipped)
            _probe(validation)
    if skipped:
        notes.append(f"files that are not named as images are left out: {len(skipped):,}, such as {skipped[0]}")
    return Dataset(
        f"class folders in {root}",
        tuple(classes),
        _suitable_shape(_probe(training)),
        training,
        validation,
        tuple(notes),
    )


def peek_shape(root: Path) -> Shape:
    """Judge the input shape from a few headers, without listing the whole set."""
    names = (name for name in _walk(_find_sets(root)[0], frozenset()) if name.lower().endswith(_SUFFIXES))
    shapes = [decode.read_shape(name) for name in itertools.islice(names, 16)]
    return _suitable_shape(shapes) if shapes else PHOTO_SHAPE


def _find_sets(root: Path) -> tuple[Path, Path | None]:
    """Return the folders that hold the training classes and the validation classes.

    A name alone does not decide: `train` may be a class beside `bus`, and `test_tube` one beside `flask`.
    """
    folders = _subfolders(root)
    trainings, validations = _named(folders, _TRAINING), _named(folders, _VALIDATION)
    for training in trainings:
        others = [folder for folder in validations if folder != training]
        exact = training.name.lower() in _TRAINING
        if (exact and others) or (_subfolders(training) and (exact or others or len(folders) == 1)):
            return training, next(iter(others), None)
    classes = {_fold(folder.name) for folder in folders}
    mirrors = (
        folder
        for folder in validations
        if classes & {_fold(sub.name) for sub in _subfolders(folder)} - {_fold(folder.name)}
    )
    return root, next(mirrors, None)


def _named(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    exact = [folder for word in words for folder in folders if folder.name.lower() == word]
    return exact + [folder for word in words for folder in folders if word in re.findall("[a-z]+", folder.name.lower())]


def _load_validation(root: Path, class_names: list[str], skipped: list[str]) -> Images:
    numbers = {_fold(name): number for number, name in enumerate(class_names)}
    numbers |= {name: number for number, name in enumerate(class_names)}
    classes = []
    for folder in _subfolders(root):
        number = numbers.get(folder.name, numbers.get(_fold(folder.name)))
        if number is None:
            raise InputError(f"{folder} is not a class of the training set{nearest(folder.name, class_names)}")
        classes.append((number, _list(folder, skipped)))
    if not any(files for _, files in classes):
        raise InputError(f"{root} has no images in class folders")
    return _labelled(classes)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def _subfolders(folder: Path) -> list[Path]:
    folders = (Path(entry) for entry in list(os.scandir(folder)) if entry.is_dir() and _is_visible(entry.name))
    return sorted(path for path in folders if not _holds_runs(path))


def _holds_runs(folder: Path) -> bool:
    """Training from inside a dataset's folder leaves its results there."""
    return (folder / "metrics.jsonl").exists() or (folder.name == "runs" and any(folder.glob("*/metrics.jsonl")))


def _list(folder: Path, skipped: list[str]) -> list[str]:
    images: list[str] = []
    for path in sorted(_walk(folder, frozenset())):
        (images if path.lower().endswith(_SUFFIXES) else skipped).append(path)
    return images


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[str]:
    """Yield the files at any depth. Links are followed, unless they lead back up."""
    if (real := folder.resolve()) not in above:
        for entry in list(os.scandir(folder)):
            if _is_visible(entry.name):
                yield from _walk(Path(entry), above | {real}) if entry.is_dir() else [entry.path]


def _labelled(classes: list[tuple[int, list[str]]]) -> Images:
    names = np.array([name for _, files in classes for name in files], dtype=object)
    numbers = np.array([number for number, _ in classes], dtype=np.int64)
    return Images(names, np.repeat(numbers, [len(files) for _, files in classes]))


def _probe(images: Images) -> list[Shape]:
    """Read the headers of files spread over the whole set."""
    chosen = np.unique(np.linspace(0, len(images) - 1, _PROBES).astype(int))
    return [decode.read_shape(name) for name in images.items[chosen]]


def _suitable_shape(shapes: list[Shape]) -> Shape:
    heights, widths, channels = zip(*shapes, strict=True)
    height, width = int(np.median(heights)), int(np.median(widths))
    return (height, width, max(channels)) if max(height, width) <= SMALL else PHOTO_SHAPE
