"""Reads class folders, laid out as `CLASS/`, `train/CLASS/` or `CLASS/train/`."""

import os
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from treadle.errors import InputError
from treadle.vision.data import archives, labels, listing, names
from treadle.vision.data.dataset import Dataset, ImageSet, UnlabelledTestSet
from treadle.vision.data.formats import masks, nesting
from treadle.vision.data.listing import has_images, subfolders
from treadle.vision.data.names import TEST, TRAINING, VALIDATION, casefold
from treadle.vision.data.reading import Reading

_ClassFolder = tuple[int, Path]
"""A class index, and a folder of that class's images."""
_FILLERS = ("images", "image", "imgs", "img", "data", "unknown", "unlabeled", "unlabelled")


def load(root: Path, reading: Reading) -> tuple[Dataset, list[str]]:
    """Return the dataset, and the non-image files in its sets."""
    training_root, validation_root, test_root = _find_sets(root)
    class_names = _class_names(root, training_root, legacy_rules := reading.legacy)
    if (
        training_root == root
        and not (test_root or legacy_rules)
        and (test_root := _loose_test(root, class_names, reading))
    ):
        class_names = names.sort_classes(name for name in class_names if name != test_root.name)
    # macOS stores accents apart from their letters. Lists, and people at a keyboard, write them composed.
    on_disk = {name if legacy_rules else unicodedata.normalize("NFC", name): name for name in class_names}
    class_names = names.sort_classes(on_disk)
    training = list(enumerate(training_root / on_disk[name] for name in class_names))
    validation: list[_ClassFolder] = []
    test: list[_ClassFolder] = []
    parents, notes, nested = [training_root], [], None
    if not (validation_root or test_root):
        if nested := next((folder for _, folder in training if _holds_sets(folder)), None):
            parents += [folder for _, folder in training]
            training, validation, test = _sets_in_classes(training, nested)
    elif validation_root and _is_unlabelled(validation_root, class_names):
        notes.append(f"{validation_root} has no class folders, so it is not used")
    elif validation_root:
        validation = _classes_in(validation_root, class_names)
        parents.append(validation_root)

    used = [*(folder for _, folder in training + validation + test), *filter(None, (validation_root, test_root))]
    links = nesting.LinkChecker(used)
    non_images: list[str] = []
    mask_files: list[str] = []

    def list_class(folder: Path) -> list[str]:
        if legacy_rules:
            return [x for x in list_images(folder, non_images) if not x.lower().endswith(names.HEIC_SUFFIXES)]
        paths = list_images(folder, non_images, partial(links.check, folder))
        mask_files.extend(sorted(found := masks.find_masks(paths, folder)))
        return [path for path in paths if path not in found] if found else paths

    def list_classes(classes: list[_ClassFolder]) -> dict[Path, list[str]]:
        return {folder: list_class(folder) for _, folder in classes}

    def read_test() -> ImageSet:
        if test_root and _is_unlabelled(test_root, class_names):
            advice = "; if it is a class, rename it" * (test_root.parent == training_root)
            raise UnlabelledTestSet(f"it has no class folders{advice}")
        classes = _classes_in(test_root, class_names) if test_root else test
        nesting.refuse_linked_classes(training + classes)
        return _to_images(classes, list_classes(classes))

    if not legacy_rules:
        nesting.refuse_linked_classes(training + validation)
    files = list_classes(training)
    if empty := next((folder for folder, images in files.items() if not images), None):
        raise InputError(f"{empty} has no images{_what_instead(empty)}")
    if not (legacy_rules or nested):
        nesting.refuse_nested_copies(files)
        masks.refuse_mask_class(files)

    location = "the class folders" if training_root == root else _location(root, training_root, [])
    places = {"train": _location(root, None, training) if nested else location}
    data = Dataset(f"class folders in {root}", class_names, _to_images(training, files), None, (*notes,), places=places)
    if images := _to_images(validation, list_classes(validation)):
        data = data.with_validation(_location(root, validation_root, validation), images)
    if test_root or any(has_images(folder) for _, folder in test):
        data = data.with_test(_location(root, test_root, test), read_test, optional=validation_root is not None)

    known = {*parents, *used, *(x for top in (training_root, validation_root, test_root) if top for x in top.parents)}
    children = (path for parent in dict.fromkeys([root, *parents]) for path in subfolders(parent))
    unused = [f"{path}/" for path in children if path not in known and has_images(path)]
    parents += [test_root] if test_root and data.test else []
    loose = [str(path) for folder in parents for path in listing.files_in(folder, bool)]
    expected = "a class's train, val or test folder" if nested else "a class folder"
    data = data.with_ignored(unused, "not a class or a set that this run reads")
    data = data.with_ignored([path for path in loose if names.is_image(path)], f"not in {expected}")
    data = data.with_ignored(non_images, "not a supported image file extension")
    data = data.with_ignored(mask_files, "detected as a segmentation mask")
    return data, [*non_images, *(path for path in loose if not names.is_image(path))]


def load_unlabelled(root: Path) -> Dataset:
    """Return a folder's loose images as one class without a name."""
    paths = list_images(root, [])
    images = ImageSet.from_items(paths, [0] * len(paths))
    return Dataset(f"images without labels in {root}", ("",), images, None, places={"train": "the folder"})


def class_folders(root: Path) -> list[Path]:
    training_root, _, _ = _find_sets(root)
    folders = subfolders(training_root)
    set_folders = _sets_among_classes(folders) if training_root == root else []
    return [folder for folder in folders if folder not in set_folders]


def training_images(root: Path) -> Iterator[str]:
    """Yield training image paths lazily, so that a caller can stop without listing the whole set."""
    return filter(names.is_image, listing.walk(_find_sets(root)[0]))


def list_images(folder: Path, non_images: list[str], check_link: listing.LinkCheck | None = None) -> list[str]:
    """Return the sorted image paths at any depth, and append the other files to `non_images`."""
    images: list[str] = []
    for path in sorted(listing.walk(folder, check_link)):
        (images if names.is_image(path) else non_images).append(path)
    return images


def _class_names(root: Path, training_root: Path, legacy_rules: bool) -> tuple[str, ...]:
    if not (class_names := names.sort_classes(folder.name for folder in class_folders(root))):
        raise InputError(
            f"{training_root} has no class folders, CSV list, shards, or IDX or CIFAR files; "
            "put each class's images in a folder, or add a labels.csv"
        )
    if not legacy_rules and (pair := labels.near_duplicates(class_names, cased_letters=True)):
        raise InputError(
            f"{training_root}: the folders {pair[0]!r} and {pair[1]!r} may be one class; merge them, or rename one"
        )
    return class_names


def _what_instead(folder: Path) -> str:
    """Say what a folder without images holds, if anything."""
    if (file := min(islice(listing.walk(folder), 100), default=None)) is None:
        return ""
    if archives.is_archive(file):
        return f", only archives such as {Path(file).name}; unpack them"
    if file.lower().endswith((".parquet", ".csv", ".jsonl")):
        return f", only files such as {Path(file).name}; if that is the dataset, pass it or its folder"
    return f", only files such as {Path(file).name}, which is not a format that treadle reads"


def _loose_test(root: Path, class_names: tuple[str, ...], reading: Reading) -> Path | None:
    """Return a `test/` of images without labels that lies beside two or more classes."""
    loose = (root / name for name in class_names if name.lower() in TEST and name not in reading.outputs)
    return next((folder for folder in loose if len(class_names) > 2 and not subfolders(folder)), None)


def _location(root: Path, folder: Path | None, classes: list[_ClassFolder]) -> str:
    return (
        f"{folder.relative_to(root)}/" if folder else ", ".join(dict.fromkeys(f"*/{path.name}/" for _, path in classes))
    )


def _find_sets(root: Path) -> tuple[Path, Path | None, Path | None]:
    """Return the folders that contain the training, the validation and the test classes.

    A folder's name alone cannot decide: `train` may be a class beside `bus`, and `test_tube` a class beside `flask`.
    """
    folders = subfolders(root)
    candidates, held_out = _matching(folders, TRAINING), _matching(folders, VALIDATION + TEST)
    for training in candidates:
        others = [folder for folder in held_out if folder != training]
        exact = training.name.lower() in TRAINING
        paired = any(exact or names.non_set_words(other.name) == names.non_set_words(training.name) for other in others)
        if paired or (subfolders(training) and (exact or others or len(folders) == 1)):
            validation, test = _validation_and_test(others)
            return _unwrapped(training), validation and _unwrapped(validation), test and _unwrapped(test)
    return root, *_validation_and_test(_sets_among_classes(folders))


def _unwrapped(folder: Path) -> Path:
    """Return the folder with a set's classes, which archives often nest: seg_train/seg_train/ or train/images/."""
    while len(inner := subfolders(folder)) == 1 and _is_filler(inner[0]) and subfolders(inner[0]):
        folder = inner[0]
    return folder


def _is_filler(folder: Path) -> bool:
    """Whether a folder's name repeats its parent's or is generic, so that it is no class if it is the only folder."""
    name, kind = folder.name.lower(), names.set_of(folder.name)
    return name in (*_FILLERS, folder.parent.name.lower()) or (
        kind is not None and kind == names.set_of(folder.parent.name)
    )


def _validation_and_test(folders: list[Path]) -> tuple[Path | None, Path | None]:
    # `train_val` is usually the union of two sets, so use it only if there is no other candidate.
    folders = [folder for folder in folders if not _matching([folder], TRAINING)] or folders
    validation = next(iter(_matching(folders, VALIDATION)), None)
    return validation, next((folder for folder in _matching(folders, TEST) if folder != validation), None)


def _holds_sets(folder: Path) -> bool:
    if "train" not in "/".join(os.listdir(folder)).lower():  # noqa: PTH208  # A quick test for large folders.
        return False
    training, validation, test = _find_sets(folder)
    return training != folder and bool(validation or test)


def _is_unlabelled(folder: Path, class_names: tuple[str, ...]) -> bool:
    """Whether a set's images lie loose in it, or in one folder such as `images/` or `unknown/`."""
    inner, classes = subfolders(folder), set(map(casefold, class_names))
    return has_images(folder) and all(_is_filler(child) and casefold(child.name) not in classes for child in inner)


def _classes_in(folder: Path, class_names: tuple[str, ...]) -> list[_ClassFolder]:
    class_index = names.ClassIndex(class_names)
    classes = sorted((class_index(child.name, folder), child) for child in subfolders(folder))
    if not any(has_images(child) for _, child in classes):
        raise InputError(f"{folder} has no images in class folders")
    return classes


def _sets_in_classes(classes: list[_ClassFolder], example: Path) -> list[list[_ClassFolder]]:
    """Return the training, validation and test folders of a `CLASS/train/` layout. Errors cite the class `example`."""
    training, validation, test = [], [], []
    for label, folder in classes:
        children = subfolders(folder)
        if (train_folder := next(iter(_matching(children, TRAINING)), None)) is None:
            raise InputError(f"{example} holds a training and a held-out set, but {folder} has no train folder")
        held_out = [child for child in _matching(children, VALIDATION + TEST) if child != train_folder]
        val_folder, test_folder = _validation_and_test(held_out)
        training.append((label, train_folder))
        validation += [(label, val_folder)] if val_folder else []
        test += [(label, test_folder)] if test_folder else []
    return [training, validation, test]


def _sets_among_classes(folders: list[Path]) -> list[Path]:
    """Return the validation and test sets that are siblings of the class folders, as in `cat/ dog/ val/cat/`."""
    classes = {casefold(folder.name) for folder in folders}
    children = {f: {casefold(child.name) for child in subfolders(f)} for f in _matching(folders, VALIDATION + TEST)}
    found = [folder for folder, inside in children.items() if classes & inside - {casefold(folder.name)}]
    # A `test/` without subfolders is an unlabelled test set, if a validation set exists and has no class "test".
    absent = set(TEST).difference(*(children[folder] for folder in found)) if _matching(found, VALIDATION) else set()
    return found + [folder for folder, inside in children.items() if not inside and casefold(folder.name) in absent]


def _matching(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    exact = [folder for word in words for folder in folders if folder.name.lower() == word]
    return exact + [folder for word in words for folder in folders if word in names.words(folder.name)]


def _to_images(classes: list[_ClassFolder], files: dict[Path, list[str]]) -> ImageSet:
    items = [path for _, folder in classes for path in files[folder]]
    return ImageSet.from_items(items, [label for label, folder in classes for _ in files[folder]])
