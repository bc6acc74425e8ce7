"""Class folders: one folder of images for each class, at the top or under train/."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from treadle.errors import InputError, nearest
from treadle.vision.data import decode
from treadle.vision.data.dataset import PHOTO_SHAPE, SMALL, Dataset, Images
from treadle.vision.data.known import Shape

_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test", "testing")
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_PROBES = 256


def load(root: Path) -> Dataset:
    parts = {folder.name.lower(): folder for folder in _subfolders(root)}
    training_root = next((parts[name] for name in _TRAINING if name in parts), root)
    candidates = [parts[name] for name in _VALIDATION if name in parts]
    if training_root is not root and not _subfolders(training_root) and not candidates:
        training_root = root  # `train` is a class, beside `bus` and `car`.
    skipped: list[str] = []

    classes = {folder.name: _list(folder, skipped) for folder in _subfolders(training_root)}
    if not classes:
        raise InputError(f"{training_root} has no class folders or IDX files; put each class's images in a folder")
    for name, files in classes.items():
        if not files:
            raise InputError(f"{training_root / name} has no images")
    training = _labelled(list(enumerate(classes.values())))

    validation, notes = None, []
    if training_root is not root and candidates:
        folder = candidates[0]
        if _subfolders(folder) or not folder.name.lower().startswith("test"):
            validation = _load_validation(folder, list(classes), skipped)
        else:
            notes.append(f"{folder} has no class folders, so it is not used")
    if skipped:
        notes.append(f"files that are not named as images are left out: {len(skipped):,}, such as {skipped[0]}")
    return Dataset(f"class folders in {root}", tuple(classes), _shape(training), training, validation, tuple(notes))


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
    return sorted(Path(entry) for entry in list(os.scandir(folder)) if entry.is_dir() and _is_visible(entry.name))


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


def _shape(images: Images) -> Shape:
    """Judge from the headers of files spread over the whole set."""
    probes = np.unique(np.linspace(0, len(images) - 1, _PROBES).astype(int))
    heights, widths, channels = zip(*(decode.read_shape(name) for name in images.items[probes]), strict=True)
    height, width = int(np.median(heights)), int(np.median(widths))
    return (height, width, max(channels)) if max(height, width) <= SMALL else PHOTO_SHAPE
