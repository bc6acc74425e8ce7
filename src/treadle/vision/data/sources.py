"""Entry point of the dataset readers: locates a dataset, detects its format and checks that its images open."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np

from treadle.errors import InputError
from treadle.vision.data import cache, download, listing
from treadle.vision.data.catalog import DATASETS, Shape
from treadle.vision.data.dataset import Dataset, ImageSet, ShardItem, SkippedImage
from treadle.vision.data.formats import cifar, folders, idx, tfrecords, webdataset
from treadle.vision.data.lists import csv_sets, folder_check
from treadle.vision.data.loading import decode, white_level
from treadle.vision.data.reading import Reading

FORMATS = (idx, cifar, tfrecords, csv_sets, webdataset)
"""Reader modules, each with `recognises`, `load` and `peek_shape`. Any other folder is read as class folders."""

_MAX_HEADERS = 10_000
"""The most image headers checked per set before training. A larger set may hide a damaged file until it is loaded."""


def find(
    path: Path | None,
    name: str | None,
    reading: Reading | None = None,
    *,
    skip_unreadable: bool = False,
    legacy_rules: bool = False,
) -> Dataset:
    """Read the dataset at `path`, or the public dataset `name` of `DATASETS`, which is downloaded if necessary.

    `legacy_rules` reads as treadle did for run format 1, so that an old run gets the same images. Class folders keep
    their masks and are not checked for links, copies, similar names or conflicting lists. CSV lists accept labels like
    `NA`, and only columns like `split` assign their rows to sets.
    """
    path = _locate(path, name) if name else path
    if path is None or not path.exists():
        raise InputError(f"{path} does not exist" if path else f"dataset={name} needs its files; add --dataset-path")
    path, reader = _detect_format(path)
    if reader is csv_sets:
        data = csv_sets.load(path, reading, legacy_rules=legacy_rules)
    elif reader is folder_check and legacy_rules:
        data, _ = folders.load(path, legacy_rules=True)
    else:
        data = reader.load(path)
    if path.is_dir() and reader in (csv_sets, folder_check):
        data = data.with_ignored(csv_sets.prediction_files(path), "a model's predictions are not labels")
    for other, info in DATASETS.items():
        if name not in (None, other) and tuple(data.training.labels[:10].tolist()) == info.first_labels:
            raise InputError(f"{path} holds {other}, not {name}; change --dataset or --dataset-path")
    if name and data.class_names == tuple(map(str, range(len(DATASETS[name].class_names)))):
        data = replace(data, class_names=DATASETS[name].class_names)
    if skip_unreadable:
        data = _drop_unreadable(data)
    return replace(_inspect_headers(data), root=path if path.is_dir() else path.parent)


def peek_shape(path: Path) -> Shape | None:
    """Guess the input shape from a few image headers, without indexing the dataset. Return None if none is readable."""
    try:
        path, reader = _detect_format(path)
        if reader is folder_check:
            return decode.peek_shape(folders.training_images(path))
        return reader.peek_shape(path)
    except (InputError, OSError):
        return None


def built_in() -> Dataset:
    data = find(Path(__file__).parent / "sample", "fashion_mnist")
    return replace(data, description="the built-in sample of Zalando's Fashion-MNIST")


def sample() -> Dataset:
    """Return the built-in dataset with its test set as the validation set, for scripts that want two sets."""
    data = built_in()
    return replace(data, validation=data.test, test=None)


def synthetic(name: str) -> Dataset:
    """Return a dataset shaped like `DATASETS[name]`. It repeats one noise image by broadcasting, to save memory."""
    info = DATASETS[name]
    image = np.random.default_rng(0).normal(127, 60, info.shape).clip(0, 255).astype(np.uint8)
    pixels = np.broadcast_to(image, (info.training_images, *info.shape))
    images = ImageSet(pixels, np.arange(info.training_images) % info.classes)
    names = info.class_names or tuple(map(str, range(info.classes)))
    # Keep the validation set tiny, because every image is the same.
    validation = ImageSet(pixels[: info.classes][:16], images.labels[: info.classes][:16])
    return Dataset(f"synthetic data shaped like {name}", names, images, validation, shape=info.shape)


def _detect_format(path: Path) -> tuple[Path, ModuleType]:
    for reader in FORMATS:
        if reader.recognises(path):
            return path, reader
    if not path.is_dir():
        raise InputError(f"{path} is neither a folder, a CSV list nor a shard")
    # Look inside a lone subfolder, because unpacking an archive often adds one.
    if len(inner := listing.subfolders(path)) == 1 and any(reader.recognises(inner[0]) for reader in FORMATS[:3]):
        return _detect_format(inner[0])
    if csv_sets.has_training_list(path) and len(folders.class_folders(path)) < 2:
        return path, csv_sets  # The CSV reader will report what is wrong with the list.
    if (predictions := csv_sets.prediction_files(path)) and len(folders.class_folders(path)) < 2:
        raise InputError(f"{predictions[0]} holds predictions, not labels; to train on it, pass it as the dataset")
    return path, folder_check


def _locate(path: Path | None, name: str) -> Path | None:
    """Return the folder of a named dataset, downloading it if needed. Without `path`, search the cwd and the cache."""
    info = DATASETS[name]
    download_to = (path or cache.folder() / "datasets") / info.folder
    candidates = [(path or Path.cwd()) / child for child in (info.folder, name, "")] + [download_to]
    reader = idx if info.shape[2] == 1 else cifar if info.files else tfrecords
    for folder in candidates:
        if folder.is_dir() and reader.recognises(folder) and not (folder / download.INCOMPLETE_MARKER).exists():
            return folder
    has_archive = path and any((path / file).exists() for file in info.files)
    if not info.files or (path and not has_archive and _has_dataset(path)):
        return path
    download_to = path if path and has_archive else download_to
    download.fetch(info, download_to)
    return download_to


def _has_dataset(path: Path) -> bool:
    if not path.is_dir():
        return path.exists()
    return any(reader.recognises(path) for reader in FORMATS) or any(folders.training_images(path))


def _inspect_headers(data: Dataset) -> Dataset:
    """Read image headers from each set, to report unreadable files early and to set `shape` and `white_level`."""
    items_16_bit: list[str | ShardItem] = []
    headers: list[decode.Header] = []

    def inspect(images: ImageSet) -> ImageSet:
        count = _MAX_HEADERS if images.is_encoded else 1
        items = images.take(np.unique(np.linspace(0, len(images) - 1, count).astype(int)))
        headers[:] = map(decode.read_header, items)
        items_16_bit.extend(item for item, header in zip(items, headers, strict=True) if header.is_16_bit)
        return images

    inspect(data.training)
    data = replace(data, shape=decode.common_shape(headers) if data.training.is_encoded else headers[0].shape)
    if data.validation is not None:
        inspect(data.validation)
    if (test := data.test) is not None:
        data = data.with_test(data.places["test"], lambda: inspect(test))
    return replace(data, white_level=white_level.white_level(items_16_bit))


def _drop_unreadable(data: Dataset) -> Dataset:
    """Drop the images that fail to decode. The run is then the same as if those files did not exist."""
    skipped: list[SkippedImage] = []

    def readable(images: ImageSet, set_name: str) -> ImageSet:
        if not images.is_encoded:
            return images
        sharded = isinstance(images.items[0], ShardItem)
        paths = list(dict.fromkeys(item.shard for item in images.items) if sharded else images.items)
        errors = cache.memoize("unreadable 1", paths, lambda: _decode_errors(images))
        if len(errors) == len(images):
            raise InputError(f"none of the {set_name} images can be read; {errors[0][1]}")
        skipped.extend(SkippedImage(images.name(i), data.label_text(images.labels[i]), why) for i, why in errors)
        kept = images.select(~np.isin(np.arange(len(images)), [index for index, _ in errors]))
        if (
            set_name == "training"
            and kept.labels.ndim == 1
            and len(emptied := np.setdiff1d(images.labels, kept.labels))
        ):
            cause = next(error for index, error in errors if images.labels[index] == emptied[0])
            raise InputError(f"no training image of the class {data.class_names[emptied[0]]!r} can be read; {cause}")
        return kept

    data = replace(data, training=readable(data.training, "training"))
    data = replace(data, validation=data.validation and readable(data.validation, "validation"))
    if (test := data.test) is not None:
        data = data.with_test(data.places["test"], lambda: readable(test, "test"))
    data = replace(data, skipped=tuple(skipped))
    return data.with_note(f"skipping unreadable images ({len(skipped):,}): {skipped[0].cause}") if skipped else data


def _decode_errors(images: ImageSet) -> list[tuple[int, str]]:
    def try_decode(index: int) -> str | None:
        try:
            decode.load(images.take(index), 1)
        except decode.UnreadableImage as error:
            return str(error)
        return None

    errors: list[tuple[int, str]] = []
    with ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="treadle-check") as pool:
        for start in range(0, len(images), 256):
            chunk = range(start, min(start + 256, len(images)))
            errors += [(index, text) for index, text in zip(chunk, pool.map(try_decode, chunk), strict=True) if text]
    return errors
