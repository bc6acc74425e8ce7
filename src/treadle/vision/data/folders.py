"""Class folders: one folder of images for each class, at the top or under train/."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treadle.errors import InputError
from treadle.vision.data import names
from treadle.vision.data.dataset import Dataset, Images
from treadle.vision.data.names import TRAINING, VALIDATION, fold


def load(root: Path) -> Dataset:
    training_root, validation_root = _find_sets(root)
    others: list[str] = []
    class_names = names.ordered(folder.name for folder in class_folders(root))
    if not class_names:
        raise InputError(
            f"{training_root} has no class folders, CSV list, shards, or IDX or CIFAR files; "
            "put each class's images in a folder"
        )
    classes = [list_images(training_root / name, others) for name in class_names]
    for name, files in zip(class_names, classes, strict=True):
        if not files:
            raise InputError(f"{training_root / name} has no images")

    validation, notes = None, []
    if validation_root is not None:
        if not subfolders(validation_root) and list_images(validation_root, []):
            notes.append(f"{validation_root} has no class folders, so it is not used")
        else:
            validation = _load_validation(validation_root, class_names, others)
    used = {training_root, validation_root, *(training_root / name for name in class_names)}
    if unused := [path.name for path in subfolders(root) if path not in used and _has_images(path)]:
        notes.append(f"folders of images in {root} that are not used: {len(unused):,}, such as {unused[0]}")
    sets = [training_root, validation_root] if validation and validation_root else [training_root]
    if loose := [path for folder in sets for path in names.files_in(folder) if names.is_image(path.name)]:
        notes.append(f"images that are in no class folder are left out: {len(loose):,}, such as {loose[0]}")
    if others:
        notes.append(f"files that are not named as images are left out: {len(others):,}, such as {others[0]}")
    training = _labelled(list(enumerate(classes)))
    return Dataset(f"class folders in {root}", class_names, training, validation, tuple(notes))


def class_folders(root: Path) -> list[Path]:
    training_root, _ = _find_sets(root)
    folders = subfolders(training_root)
    mirrors = _mirrors(folders) if training_root == root else []
    return [folder for folder in folders if folder not in mirrors]


def training_images(root: Path) -> Iterator[str]:
    """Yield training images as they are found, without listing the whole set."""
    return filter(names.is_image, _walk(_find_sets(root)[0], frozenset()))


def list_images(folder: Path, others: list[str]) -> list[str]:
    """Return the images at any depth, in order, and add the other files to `others`."""
    images: list[str] = []
    for path in sorted(_walk(folder, frozenset())):
        (images if names.is_image(path) else others).append(path)
    return images


def subfolders(folder: Path) -> list[Path]:
    folders = (Path(entry) for entry in list(os.scandir(folder)) if entry.is_dir() and names.is_visible(entry.name))
    return sorted(path for path in folders if not _holds_runs(path))


def _find_sets(root: Path) -> tuple[Path, Path | None]:
    """Return the folders that hold the training classes and the validation classes.

    A name alone does not decide: `train` may be a class beside `bus`, and `test_tube` one beside `flask`.
    """
    folders = subfolders(root)
    trainings, validations = _named(folders, TRAINING), _named(folders, VALIDATION)
    for training in trainings:
        others = [folder for folder in validations if folder != training]
        exact = training.name.lower() in TRAINING
        paired = any(exact or names.without_sets(other.name) == names.without_sets(training.name) for other in others)
        if paired or (subfolders(training) and (exact or others or len(folders) == 1)):
            return training, next(iter(others), None)
    return root, next(iter(_mirrors(folders)), None)


def _mirrors(folders: list[Path]) -> list[Path]:
    """Return the validation and test sets that lie among the class folders."""
    classes = {fold(folder.name) for folder in folders}
    return [
        folder
        for folder in _named(folders, VALIDATION)
        if classes & {fold(sub.name) for sub in subfolders(folder)} - {fold(folder.name)}
    ]


def _has_images(folder: Path) -> bool:
    with suppress(OSError):  # A folder that is not used need not be readable.
        return any(map(names.is_image, _walk(folder, frozenset())))
    return False


def _named(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    exact = [folder for word in words for folder in folders if folder.name.lower() == word]
    return exact + [folder for word in words for folder in folders if word in names.words(folder.name)]


def _load_validation(root: Path, class_names: tuple[str, ...], others: list[str]) -> Images:
    number = names.Numbers(class_names)
    classes = sorted((number(folder.name, root), list_images(folder, others)) for folder in subfolders(root))
    if not any(files for _, files in classes):
        raise InputError(f"{root} has no images in class folders")
    return _labelled(classes)


def _holds_runs(folder: Path) -> bool:
    """Training from inside a dataset's folder leaves its results there."""
    return (folder / "metrics.jsonl").exists() or (folder.name == "runs" and any(folder.glob("*/metrics.jsonl")))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[str]:
    """Yield the files at any depth. Links are followed, unless they lead back up."""
    if (real := folder.resolve()) not in above:
        for entry in list(os.scandir(folder)):
            if names.is_visible(entry.name):
                yield from _walk(Path(entry), above | {real}) if entry.is_dir() else [entry.path]


def _labelled(classes: list[tuple[int, list[str]]]) -> Images:
    return Images.of([name for _, files in classes for name in files], [n for n, files in classes for _ in files])
