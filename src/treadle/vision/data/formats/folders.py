"""Class folders: one folder of images for each class, at the top or under train/, or CLASS/train."""

import os
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import InputError
from treadle.vision.data import labels, listing, names
from treadle.vision.data.dataset import Dataset, Images
from treadle.vision.data.formats import masks, nesting, sets
from treadle.vision.data.listing import has_images, subfolders
from treadle.vision.data.names import TEST, TRAINING, VALIDATION, fold

_Class = tuple[int, Path]
"""A class's number, and a folder of its images."""


class _Lister:
    """Lists the images of classes, and keeps what it leaves out."""

    def __init__(self, links: nesting.Links | None) -> None:
        """Without `links`, every image is taken."""
        self._links = links
        self.others: list[str] = []
        self.masks: list[str] = []

    def files(self, classes: list[_Class]) -> dict[Path, list[str]]:
        found = {}
        for _, folder in classes:
            if self._links is None:
                found[folder] = list_images(folder, self.others)
                continue
            images = _sorted_images(listing.walk(folder, self._links.check(folder)), self.others)
            self.masks += sorted(left_out := masks.among(images, folder))
            found[folder] = [path for path in images if path not in left_out] if left_out else images
        return found


def load(root: Path, *, checks: bool = True) -> tuple[Dataset, list[str]]:
    """Return the dataset, and the files in its sets that are not images."""
    training_root, validation_root, test_root = _find_sets(root)
    class_names = _class_names(root, training_root, checks)
    training = list(enumerate(training_root / name for name in class_names))
    validation: list[_Class] = []
    test: list[_Class] = []
    parents, notes, nested = [training_root], [], None
    if not (validation_root or test_root):
        if nested := next((folder for _, folder in training if _holds_sets(folder)), None):
            parents += [folder for _, folder in training]
            training, validation, test = _sets_in_classes(training, nested)
    elif validation_root and _is_unlabelled(validation_root):
        notes.append(f"{validation_root} has no class folders, so it is not used")
    elif validation_root:
        validation = _classes_in(validation_root, class_names)
        parents.append(validation_root)

    read = [*(folder for _, folder in training + validation + test), *filter(None, (validation_root, test_root))]
    if checks:
        nesting.refuse_aliases(training + validation)
    lister = _Lister(nesting.Links(read) if checks else None)
    files = lister.files(training)
    if empty := next((folder for folder, images in files.items() if not images), None):
        raise InputError(f"{empty} has no images")
    if checks and not nested:
        nesting.refuse_copies(files)
        masks.refuse_class(files)

    def read_test() -> Images:
        if test_root and _is_unlabelled(test_root):
            raise sets.Unlabelled("it has no class folders")
        classes = _classes_in(test_root, class_names) if test_root else test
        nesting.refuse_aliases(training + classes)
        return _labelled(classes, lister.files(classes))

    place = "the class folders" if training_root == root else f"{training_root.name}/"
    trained = sets.Part(_place(None, training) if nested else place, _labelled(training, files))
    held = sets.Part(_place(validation_root, validation), _labelled(validation, lister.files(validation)))
    data = sets.dataset(f"class folders in {root}", class_names, trained, held if held.images else None, notes)
    if test_root or any(has_images(folder) for _, folder in test):
        data = sets.with_test(data, _place(test_root, test), read_test, optional=validation_root is not None)

    used = {*parents, *read}
    inner = (path for parent in dict.fromkeys([root, *parents]) for path in subfolders(parent))
    unused = [str(path.relative_to(root)) for path in inner if path not in used]
    parents += [test_root] if test_root and data.test else []
    loose = [str(path) for folder in parents for path in listing.files_in(folder, bool)]
    holder = "class's set" if nested else "class folder"
    for text, examples in {
        f"folders of images in {root} that are not used": [x for x in unused if has_images(root / x)],
        f"images that are in no {holder} are left out": list(filter(names.is_image, loose)),
        "files that are not named as images are left out": lister.others,
        "segmentation masks are left out": lister.masks,
    }.items():
        data = data.noting(f"{text}: {len(examples):,}, such as {examples[0]}") if examples else data
    return data, [*lister.others, *(path for path in loose if not names.is_image(path))]


def class_folders(root: Path) -> list[Path]:
    training_root, _, _ = _find_sets(root)
    folders = subfolders(training_root)
    mirrors = _mirrors(folders) if training_root == root else []
    return [folder for folder in folders if folder not in mirrors]


def training_images(root: Path) -> Iterator[str]:
    """Yield training images as they are found, without listing the whole set."""
    return filter(names.is_image, listing.walk(_find_sets(root)[0]))


def list_images(folder: Path, others: list[str]) -> list[str]:
    """Return the images at any depth, in order, and add the other files to `others`."""
    return _sorted_images(listing.walk(folder), others)


def _sorted_images(files: Iterator[str], others: list[str]) -> list[str]:
    images: list[str] = []
    for path in sorted(files):
        (images if names.is_image(path) else others).append(path)
    return images


def _class_names(root: Path, training_root: Path, checks: bool) -> tuple[str, ...]:
    if not (class_names := names.ordered(folder.name for folder in class_folders(root))):
        raise InputError(
            f"{training_root} has no class folders, CSV list, shards, or IDX or CIFAR files; "
            "put each class's images in a folder"
        )
    if checks and (twins := labels.twins(class_names, letters=True)):
        raise InputError(
            f"{training_root}: the folders {twins[0]!r} and {twins[1]!r} may be one class; merge them, or rename one"
        )
    return class_names


def _place(folder: Path | None, classes: list[_Class]) -> str:
    return f"{folder.name}/" if folder else ", ".join(dict.fromkeys(f"*/{path.name}/" for _, path in classes))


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
    if "train" not in "/".join(os.listdir(folder)).lower():  # noqa: PTH208  # Saves a look at each image.
        return False
    training, validation, test = _find_sets(folder)
    return training != folder and bool(validation or test)


def _is_unlabelled(folder: Path) -> bool:
    return has_images(folder) and not subfolders(folder)


def _classes_in(folder: Path, class_names: tuple[str, ...]) -> list[_Class]:
    number = names.Numbers(class_names)
    classes = sorted((number(inner.name, folder), inner) for inner in subfolders(folder))
    if not any(has_images(inner) for _, inner in classes):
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
    inner = {folder: {fold(sub.name) for sub in subfolders(folder)} for folder in _named(folders, VALIDATION + TEST)}
    found = [folder for folder, own in inner.items() if classes & own - {fold(folder.name)}]
    # Beside a validation set that has no such class, a plain folder `test` holds the unlabelled images.
    absent = set(TEST).difference(*(inner[folder] for folder in found)) if _named(found, VALIDATION) else set()
    return found + [folder for folder, own in inner.items() if not own and fold(folder.name) in absent]


def _named(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    exact = [folder for word in words for folder in folders if folder.name.lower() == word]
    return exact + [folder for word in words for folder in folders if word in names.words(folder.name)]


def _labelled(classes: list[_Class], files: dict[Path, list[str]]) -> Images:
    items = [path for _, folder in classes for path in files[folder]]
    return Images.of(items, [number for number, folder in classes for _ in files[folder]])
