"""Entry point of the dataset readers: locates a dataset, detects its format and checks that its images open."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from treadle.errors import InputError
from treadle.vision.data import archives, cache, copies, download, groups, listing, names
from treadle.vision.data.catalog import DATASETS, Shape
from treadle.vision.data.dataset import Dataset, ImageSet, ShardItem, SkippedImage
from treadle.vision.data.formats import cifar, folders, idx, tfrecords, webdataset
from treadle.vision.data.lists import discovery, folder_check, list_sets, predictions, targets
from treadle.vision.data.loading import decode, white_level
from treadle.vision.data.reading import NO_COLUMN, Reading
from treadle.vision.data.splits.identity import with_digests
from treadle.vision.data.tables import readers

FORMATS = (idx, cifar, tfrecords, webdataset)
"""Readers of binary formats, each with `recognises`, `load` and `peek_shape`. Other data is lists or class folders."""

_MAX_HEADERS = 10_000
"""The most image headers checked per set before training. A larger set may hide a damaged file until it is loaded."""
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


class _Source(NamedTuple):
    load: Callable[[], Dataset]
    peek_shape: Callable[[], Shape | None]
    is_list: bool = False


def find(
    path: Path | None, name: str | None, reading: Reading | None = None, *, skip_unreadable: bool = False
) -> Dataset:
    """Read the dataset at `path`, or the public dataset `name` of `DATASETS`, which is downloaded if necessary."""
    reading, path = reading or Reading(), _locate(path, name) if name else path
    for each in filter(None, (path, reading.image_dir)):
        copies.use(each)
    if path is None or not path.exists():
        raise InputError(f"{path} does not exist" if path else f"dataset={name} needs its files; add --dataset-path")
    if reading.image_dir and not reading.image_dir.is_dir():
        raise InputError(f"image-dir={reading.image_dir} is not a folder")
    folder = archives.unpacked(archive) if (archive := _archive(path)) else path
    data = (source := _detect(folder, reading)).load()
    data = replace(data, root=folder if folder.is_dir() else folder.parent, to_srgb=not reading.legacy)
    if archive:
        data = replace(data, description=data.description.replace(str(folder), str(archive)))
    for other, info in DATASETS.items():
        if name not in (None, other) and tuple(data.training.labels[:10].tolist()) == info.first_labels:
            raise InputError(f"{path} holds {other}, not {name}; change --dataset or --dataset-path")
    if name and data.class_names == tuple(map(str, range(len(DATASETS[name].class_names)))):
        data = replace(data, class_names=DATASETS[name].class_names)
    if skip_unreadable:
        data = _drop_unreadable(data, reading)
    data = _inspect_headers(data)
    return _with_groups(data if source.is_list else _without_list(data, reading), reading)


def _without_list(data: Dataset, reading: Reading) -> Dataset:
    """Apply the options to a dataset that has classes and no columns, or refuse them."""
    columns = {
        "label-column": reading.label_columns,
        "path-column": reading.path_column,
        "image-dir": reading.image_dir,
    }
    if data.training.groups is None and (reading.group_column or NO_COLUMN).lower() != NO_COLUMN:
        columns["group-column"] = reading.group_column
    for flag in (flag for flag, value in columns.items() if value and flag not in reading.optional):
        advice = "to group by file names, use --group-pattern" if flag == "group-column" else "add one, or leave it out"
        raise InputError(f"--{flag} needs a list with that column, and {data.description} has none; {advice}")
    data = targets.recast(data, reading)
    if data.task == "multi-label":  # An image with several labels is copied into the folder of each.
        data = with_digests(data)
        data = data.with_sets({name: targets.merge_rows(x, x.digests) for name, x in data.sets.items()})
    return data


def peek_shape(path: Path, reading: Reading | None = None) -> Shape | None:
    """Guess the input shape from a few image headers, without indexing the dataset. Return None if none is readable."""
    try:
        folder = archives.unpacked(archive) if (archive := _archive(path)) else path
        return _detect(folder, reading or Reading()).peek_shape()
    except (InputError, OSError):
        return None


def built_in(reading: Reading | None = None) -> Dataset:
    data = find(Path(__file__).parent / "sample", "fashion_mnist", reading)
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


def _archive(path: Path) -> Path | None:
    """Return the archive that `path` is, or that is all its folder holds. WebDataset shards are read in place."""
    if path.is_dir():
        packed = listing.files_in(path, archives.is_archive)
        if len(packed) != 1 or listing.subfolders(path) or len(listing.files_in(path, bool)) > 1:
            return None
        path = packed[0]
    is_packed = archives.is_archive(path.name) and (path.suffix.lower() == ".zip" or not webdataset.has_samples(path))
    return path if is_packed else None


def _detect(path: Path, reading: Reading) -> _Source:
    def from_lists(lists: discovery.Lists) -> _Source:
        return _Source(
            noted(partial(list_sets.load, lists, reading)), partial(list_sets.peek_shape, lists, reading), True
        )

    def noted(load: Callable[[], Dataset]) -> Callable[[], Dataset]:
        outputs = predictions.in_folder(path) if path.is_dir() else []
        return lambda: load().with_ignored(outputs, "a model's predictions are not labels")

    for reader in FORMATS:
        # A list comes before archives, and before TFRecords if there are image files too, as in some competitions.
        is_next = reader is webdataset or (reader is tfrecords and not reading.legacy and _has_records_and_files(path))
        if is_next and path.is_dir() and (lists := discovery.in_folder(path, reading)):
            return from_lists(lists)
        if reader.recognises(path):
            return _Source(partial(reader.load, path), partial(reader.peek_shape, path))
    if not path.is_dir():
        if readers.for_name(path.name):
            return from_lists(discovery.from_file(path))
        advice = "; save it as CSV UTF-8" * path.name.lower().endswith(_SPREADSHEETS)
        raise InputError(
            f"{path} is not a folder, a CSV, JSON or parquet list, a shard, or a zip or tar archive{advice}"
        )
    if (inner := _wrapped(path, reading)) or len(classes := folders.class_folders(path)) < 2:
        if lists := discovery.faulty(path, any_name=inner is None):
            return from_lists(lists)
        if inner:
            return _detect(inner, reading)
        if outputs := predictions.in_folder(path):
            raise InputError(f"{outputs[0]} holds predictions, not labels; to train on it, pass it as the dataset")
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            raise InputError(f"{path} is in Arrow's format; in Python, pass datasets.load_from_disk() to treadle.train")
        if sheets := listing.files_in(path, lambda name: name.lower().endswith(_SPREADSHEETS)):
            raise InputError(f"{sheets[0]} is a spreadsheet; if it has the labels, save it as CSV UTF-8")
        if reading.lenient and not classes and listing.has_images(path):
            return _Source(partial(folders.load_unlabelled, path), lambda: None)
    load = noted(partial(folder_check.load, path, reading))
    return _Source(load, lambda: decode.peek_shape(folders.training_images(path)))


def _has_records_and_files(path: Path) -> bool:
    return path.is_dir() and tfrecords.recognises(path) and listing.has_images(path)


def _wrapped(path: Path, reading: Reading) -> Path | None:
    """Return the folder that `path` only wraps, as unpacking an archive often makes one do."""
    inner = listing.subfolders(path)
    inner = [x for x in inner if x.name.lower() not in (*names.LIST_FOLDERS, "docs") or listing.has_images(x)]
    if len(inner) != 1 or names.casefold(inner[0].name) in map(names.casefold, reading.outputs):
        return None
    has_files = any(reader.recognises(inner[0]) for reader in FORMATS)
    if names.set_of(inner[0].name) == "train" and len(folders.class_folders(path)) > 1 and not has_files:
        return None  # The reader of class folders looks there itself.
    return (
        inner[0] if has_files or listing.subfolders(inner[0]) or listing.files_in(inner[0], readers.for_name) else None
    )


def _with_groups(data: Dataset, reading: Reading) -> Dataset:
    if reading.group_pattern:
        return groups.from_pattern(data, reading.group_pattern, required="group-pattern" not in reading.optional)
    is_settled = data.training.groups is not None or reading.group_column or reading.legacy
    return data if is_settled else groups.from_roboflow_names(data)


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
    has_lists = bool(discovery.in_folder(path, Reading()))
    return has_lists or any(reader.recognises(path) for reader in FORMATS) or any(folders.training_images(path))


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


def _drop_unreadable(data: Dataset, reading: Reading) -> Dataset:
    """Drop the images that fail to decode. The run is then the same as if those files did not exist."""
    skipped: list[SkippedImage] = []

    def readable(images: ImageSet, set_name: str) -> ImageSet:
        if not images.is_encoded:
            return images
        items = images.take(slice(None))
        paths = list(dict.fromkeys(item.shard if isinstance(item, ShardItem) else item for item in items))
        # The result has positions, so it holds only for the same images in the same order.
        order = xxh3_64(os.fsencode("\n".join(images.names()))).hexdigest()
        errors = cache.memoize(f"unreadable 2 {order}", paths, lambda: _decode_errors(images))
        if len(errors) == len(images) and not (reading.lenient and set_name != "training"):
            raise InputError(f"none of the {set_name} images can be read; {errors[0][1]}")
        skipped.extend(SkippedImage(images.name(i), data.label_text(images.labels[i]), why) for i, why in errors)
        kept = images.select(~np.isin(np.arange(len(images)), [index for index, _ in errors]))
        if (
            set_name == "training"
            and not reading.lenient
            and kept.labels.ndim == 1
            and len(emptied := np.setdiff1d(images.labels, kept.labels))
        ):
            cause = next(error for index, error in errors if images.labels[index] == emptied[0])
            raise InputError(f"no training image of the class {data.class_names[emptied[0]]!r} can be read; {cause}")
        return kept

    data = replace(data, training=readable(data.training, "training"))
    data = replace(data, validation=(data.validation and readable(data.validation, "validation")) or None)
    if (test := data.test) is not None:
        data = data.with_test(data.places["test"], lambda: readable(test, "test"))
    data = replace(data, test=data.test or None, skipped=tuple(skipped))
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
