"""Reads the binary version of CIFAR-10 and CIFAR-100. A row has label bytes, then three 32 x 32 colour planes."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.vision.data import listing
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import Dataset, ImageSet

_PIXELS = 3 * 32 * 32


class _Variant(NamedTuple):
    training: str
    test: str
    class_names: str
    label_bytes: int
    """How many bytes precede a row's pixels. The last is the label; in CIFAR-100 the first is a coarse label."""
    training_files: int
    """How many training files the complete dataset has. They are numbered from 1."""


_VARIANTS = {
    "CIFAR-10": _Variant("data_batch_*.bin", "test_batch.bin", "batches.meta.txt", 1, 5),
    "CIFAR-100": _Variant("train.bin", "test.bin", "fine_label_names.txt", 2, 1),
}


def recognises(folder: Path) -> bool:
    if (folder / "data_batch_1").is_file() or ((folder / "meta").is_file() and (folder / "train").is_file()):
        raise InputError(f"{folder} holds CIFAR as Python pickles, which can run code; use its binary version")
    return folder.is_dir() and any(_matching(folder, variant.training) for variant in _VARIANTS.values())


def load(folder: Path) -> Dataset:
    title, variant = next(item for item in _VARIANTS.items() if _matching(folder, item[1].training))
    training_files, test_files = _matching(folder, variant.training), _matching(folder, variant.test)
    training, test = _read(training_files, variant), _read(test_files, variant) if test_files else None
    class_names = [str(label) for label in range(training.labels.max() + 1)]
    for path in _matching(folder, variant.class_names):
        class_names = re.findall(r"\S(?:.*\S)?", path.read_text(encoding="utf-8-sig", errors="replace"))
    for images in filter(None, (training, test)):
        if images.labels.max() >= len(class_names):
            raise InputError(f"{folder} has the label {images.labels.max()}, but only {len(class_names)} classes")
    places = {"train": variant.training if len(training_files) > 1 else training_files[0].name}
    places |= {"test": test_files[0].name} if test_files else {}
    data = Dataset(f"{title} files in {folder}", tuple(class_names), training, None, test=test, places=places)
    expected = {variant.test, *(variant.training.replace("*", str(n + 1)) for n in range(variant.training_files))}
    if missing := sorted(expected - {path.name.lower() for path in listing.files_in(folder, bool)}):
        return data.with_note(f"{folder} is only a part of {title}: it lacks {', '.join(missing)}")
    return data


def peek_shape(folder: Path) -> Shape:
    return 32, 32, 3


def _matching(folder: Path, pattern: str) -> list[Path]:
    suffix = pattern[-4:]  # Testing the suffix first is faster in a folder of many images.
    return listing.files_in(folder, lambda name: name.lower().endswith(suffix) and fnmatchcase(name.lower(), pattern))


def _read(paths: list[Path], variant: _Variant) -> ImageSet:
    width = variant.label_bytes + _PIXELS
    for path in paths:
        if not (size := path.stat().st_size) or size % width:
            raise InputError(f"{path} is cut short, or is not CIFAR: {size:,} bytes are not whole rows of {width:,}")
    rows = np.concatenate([np.memmap(path, np.uint8, "r") for path in paths]).reshape(-1, width)
    pixels = rows[:, variant.label_bytes :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return ImageSet(np.ascontiguousarray(pixels), rows[:, variant.label_bytes - 1].astype(np.int64))
