"""Class folders: one folder of images for each class, at the top or under train/, or CLASS/train."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treadle.errors import InputError
from treadle.vision.data import names, sets
from treadle.vision.data.dataset import Dataset, Images
from treadle.vision.data.names import TEST, TRAINING, VALIDATION, fold

_Class = tuple[int, Path]
"""A class's number, and a folder of its images."""


def load(root: Path) -> Dataset:
    training_root, validation_root, test_root = _find_sets(root)
    class_names = names.ordered(folder.name for folder in class_folders(root))
    if not class_names:
        raise InputError(
            f"{training_root} has no class folders, CSV list, shards, or IDX or CIFAR files; "
            "put each class's images in a folder"
        )
    training = list(enumerate(training_root / name for name in class_names))
    validation: list[_Class] = []
    test: list[_Class] = []
    parents, notes = [training_root], []
    if not (validation_root or test_root):
        if split := next((folder for _, folder in training if _holds_sets(folder)), None):
            parents += [folder for _, folder in training]
            training, validation, test = _sets_in_classes(training, split)
    elif validation_root and _is_unlabelled(validation_root):
        notes.append(f"{validation_root} has no class folders, so it is not used")
    elif validation_root:
        validation = _classes_in(validation_root, class_names)
        parents.append(validation_root)

    others: list[str] = []
    images, held = _labelled(training, others), _labelled(validation, others)
    if empty := set(range(len(class_names))).difference(images.labels.tolist()):
        raise InputError(f"{training[min(empty)][1]} has no images")

    def place(folder: Path | None, classes: list[_Class]) -> str:
        return f"{folder.name}/" if folder else ", ".join(dict.fromkeys(f"*/{path.name}/" for _, path in classes))

    nested = training[0][1].parent != training_root
    where = (
        place(None, training) if nested else "the class folders" if training_root == root else training_root.name + "/"
    )
    validated = sets.Part(place(validation_root, validation), held) if len(held) else None
    data = sets.dataset(f"class folders in {root}", class_names, sets.Part(where, images), validated, notes)

    def read_test() -> Images:
        return _labelled(_classes_in(test_root, class_names) if test_root else test, others)

    if test_root and _is_unlabelled(test_root):
        data = sets.without_test(data, place(test_root, test), "it has no class folders")
    elif test_root or any(_has_images(folder) for _, folder in test):
        data = sets.with_test(data, place(test_root, test), read_test, optional=validation_root is not None)

    used = {validation_root, test_root, *parents, *(folder for _, folder in training + validation + test)}
    unused = [path for parent in dict.fromkeys([root, *parents]) for path in subfolders(parent) if path not in used]
    if unused := list(filter(_has_images, unused)):
        example = unused[0].relative_to(root)
        data = data.noting(f"folders of images in {root} that are not used: {len(unused):,}, such as {example}")
    parents += [test_root] if test_root and data.test else []
    if loose := [path for folder in parents for path in names.files_in(folder) if names.is_image(path.name)]:
        holder = "class's set" if nested else "class folder"
        data = data.noting(f"images that are in no {holder} are left out: {len(loose):,}, such as {loose[0]}")
    if others:
        data = data.noting(f"files that are not named as images are left out: {len(others):,}, such as {others[0]}")
    return data


def class_folders(root: Path) -> list[Path]:
    training_root, _, _ = _find_sets(root)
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


def _find_sets(root: Path) -> tuple[Path, Path | None, Path | None]:
    """Return the folders that hold the training, the validation and the test classes.

    A name alone does not decide: `train` may be a class beside `bus`, and `test_tube` one beside `flask`.
    """
    folders = subfolders(root)
    trainings, held = _named(folders, TRAINING), _named(folders, VALIDATION + TEST)
    for training in trainings:
        others = [folder for folder in held if folder != training]
        exact = training.name.lower() in TRAINING
        paired = any(exact or names.without_sets(other.name) == names.without_sets(training.name) for other in others)
        if paired or (subfolders(training) and (exact or others or len(folders) == 1)):
            return training, *_held_out(others)
    return root, *_held_out(_mirrors(folders))


def _held_out(folders: list[Path]) -> tuple[Path | None, Path | None]:
    """Return the validation set and the test set among these folders."""
    # Beside a set of its own, `train_val` is the two together.
    folders = [folder for folder in folders if not _named([folder], TRAINING)] or folders
    validation = next(iter(_named(folders, VALIDATION)), None)
    return validation, next((folder for folder in _named(folders, TEST) if folder != validation), None)


def _holds_sets(folder: Path) -> bool:
    training, validation, test = _find_sets(folder)
    return training != folder and bool(validation or test)


def _is_unlabelled(folder: Path) -> bool:
    return _has_images(folder) and not subfolders(folder)


def _classes_in(folder: Path, class_names: tuple[str, ...]) -> list[_Class]:
    number = names.Numbers(class_names)
    classes = sorted((number(inner.name, folder), inner) for inner in subfolders(folder))
    if not any(_has_images(inner) for _, inner in classes):
        raise InputError(f"{folder} has no images in class folders")
    return classes


def _sets_in_classes(classes: list[_Class], split: Path) -> tuple[list[_Class], list[_Class], list[_Class]]:
    """Return the training, validation and test folders inside the classes, of which `split` is known to hold sets."""
    training, validation, test = [], [], []
    for number, folder in classes:
        inner = subfolders(folder)
        if (own := next(iter(_named(inner, TRAINING)), None)) is None:
            raise InputError(f"{split} holds a training and a held-out set, but {folder} has no train folder")
        held, tested = _held_out([other for other in _named(inner, VALIDATION + TEST) if other != own])
        training.append((number, own))
        validation += [(number, held)] if held else []
        test += [(number, tested)] if tested else []
    return training, validation, test


def _mirrors(folders: list[Path]) -> list[Path]:
    """Return the validation and test sets that lie among the class folders."""
    classes = {fold(folder.name) for folder in folders}
    return [
        folder
        for folder in _named(folders, VALIDATION + TEST)
        if classes & {fold(sub.name) for sub in subfolders(folder)} - {fold(folder.name)}
    ]


def _has_images(folder: Path) -> bool:
    with suppress(OSError):  # A folder that is not used need not be readable.
        return any(map(names.is_image, _walk(folder, frozenset())))
    return False


def _named(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    exact = [folder for word in words for folder in folders if folder.name.lower() == word]
    return exact + [folder for word in words for folder in folders if word in names.words(folder.name)]


def _holds_runs(folder: Path) -> bool:
    """Training from inside a dataset's folder leaves its results there."""
    return (folder / "metrics.jsonl").exists() or (folder.name == "runs" and any(folder.glob("*/metrics.jsonl")))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[str]:
    """Yield the files at any depth. Links are followed, unless they lead back up."""
    if (real := folder.resolve()) not in above:
        for entry in list(os.scandir(folder)):
            if names.is_visible(entry.name):
                yield from _walk(Path(entry), above | {real}) if entry.is_dir() else [entry.path]


def _labelled(classes: list[_Class], others: list[str]) -> Images:
    found = [(number, list_images(folder, others)) for number, folder in classes]
    return Images.of([name for _, files in found for name in files], [n for n, files in found for _ in files])
