"""Finds the dataset that a recipe points to."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import ModuleType

import numpy as np

from treadle.errors import InputError
from treadle.vision.data import cache, download, listing
from treadle.vision.data.catalog import DATASETS, Shape
from treadle.vision.data.dataset import Dataset, Images, Packed, Skipped
from treadle.vision.data.formats import cifar, folders, idx, sets, tfrecords, webdataset
from treadle.vision.data.lists import csv_sets, folder_check
from treadle.vision.data.loading import decode, white_level

FORMATS = (idx, cifar, tfrecords, csv_sets, webdataset)
"""Each has `recognises`, `load` and `peek_shape`. What none recognises is read as class folders."""

_PROBES = 10_000
"""Headers read from each set before training. A damaged file in a larger set is found when its turn comes."""


def find(path: Path | None, name: str | None, *, skip_unreadable: bool = False, checks: bool = True) -> Dataset:
    """Recognise the format from what is there. A known dataset is downloaded if need be, and lends its class names.

    Without `checks`, folders and lists are read as for a run of format 1: with masks, and with no flags for sets.
    """
    path = _locate(path, name) if name else path
    if path is None or not path.exists():
        raise InputError(f"{path} does not exist" if path else f"dataset={name} needs its files; add --dataset-path")
    path, reader = _format_of(path)
    if reader is csv_sets:
        data = csv_sets.load(path, checks=checks)
    else:
        data = folders.load(path, checks=False)[0] if reader is folder_check and not checks else reader.load(path)
    if path.is_dir() and reader in (csv_sets, folder_check) and (predictions := csv_sets.predictions_in(path)):
        data = data.noting(f"lists of predictions are not used: {len(predictions):,}, such as {predictions[0].name}")
    for other, known in DATASETS.items():
        if name not in (None, other) and tuple(data.training.labels[:10]) == known.first_labels:
            raise InputError(f"{path} holds {other}, not {name}; change --dataset or --dataset-path")
    if name and data.class_names == tuple(map(str, range(len(DATASETS[name].class_names)))):
        data = replace(data, class_names=DATASETS[name].class_names)
    if skip_unreadable:
        data = _readable(data)
    return replace(_probed(data), root=path if path.is_dir() else path.parent)


def peek_shape(path: Path) -> Shape | None:
    """Return the input shape that a few headers suggest, or None if there are none to read."""
    try:
        path, reader = _format_of(path)
        if reader is not folder_check:
            return reader.peek_shape(path)
        first = list(islice(folders.training_images(path), 16))
        return decode.suitable_shape(first) if first else None
    except (InputError, OSError):
        return None


def built_in() -> Dataset:
    data = find(Path(__file__).parent / "sample", "fashion_mnist")
    return replace(data, description="the built-in sample of Zalando's Fashion-MNIST")


def sample() -> Dataset:
    """Return the built-in data for a script that wants two sets, as the examples do. It validates on the test set."""
    data = built_in()
    return replace(data, validation=data.test, test=None)


def synthetic(name: str) -> Dataset:
    """Return one image of noise, repeated to the size of a known dataset without taking the memory."""
    known = DATASETS[name]
    image = np.random.default_rng(0).normal(127, 60, known.shape).clip(0, 255).astype(np.uint8)
    pixels = np.broadcast_to(image, (known.training_images, *known.shape))
    images = Images(pixels, np.arange(known.training_images) % known.classes)
    names = known.class_names or tuple(map(str, range(known.classes)))
    # Validating on more copies of the image would show nothing new.
    validation = Images(pixels[: known.classes][:16], images.labels[: known.classes][:16])
    return Dataset(f"synthetic data shaped like {name}", names, images, validation, shape=known.shape)


def _format_of(path: Path) -> tuple[Path, ModuleType]:
    for reader in FORMATS:
        if reader.recognises(path):
            return path, reader
    if not path.is_dir():
        raise InputError(f"{path} is neither a folder, a CSV list nor a shard")
    # An archive unpacks into a folder of its own.
    if len(inner := listing.subfolders(path)) == 1 and any(reader.recognises(inner[0]) for reader in FORMATS[:3]):
        return _format_of(inner[0])
    if csv_sets.is_named_in(path) and len(folders.class_folders(path)) < 2:
        return path, csv_sets  # Which says what is wrong with the list.
    if (predictions := csv_sets.predictions_in(path)) and len(folders.class_folders(path)) < 2:
        raise InputError(f"{predictions[0]} holds predictions, not labels; to use it even so, give it as the dataset")
    return path, folder_check


def _locate(path: Path | None, name: str) -> Path | None:
    """Return where a known dataset is. Without a path, that is in the working folder or in the cache."""
    known = DATASETS[name]
    home = (path or cache.folder() / "datasets") / known.folder
    places = [(path or Path.cwd()) / child for child in (known.folder, name, "")] + [home]
    native = idx if known.shape[2] == 1 else cifar if known.files else tfrecords
    for place in places:
        if place.is_dir() and native.recognises(place) and not (place / download.UNFINISHED).exists():
            return place
    archived = path and any((path / file).exists() for file in known.files)
    if not known.files or (path and not archived and _holds_data(path)):
        return path
    home = path if path and archived else home
    download.fetch(known, home)
    return home


def _holds_data(path: Path) -> bool:
    if not path.is_dir():
        return path.exists()
    return any(reader.recognises(path) for reader in FORMATS) or any(folders.training_images(path))


def _probed(data: Dataset) -> Dataset:
    """Read headers from each set, which finds unreadable files early, and set the shape and the white level."""
    deep: list[str | Packed] = []

    def headers(images: Images) -> list[decode.Header]:
        items = images.take(np.unique(np.linspace(0, len(images) - 1, _PROBES if images.encoded else 1).astype(int)))
        found = list(map(decode.read_header, items))
        deep.extend(item for item, header in zip(items, found, strict=True) if header.is_16_bit)
        return found

    def checked(images: Images) -> Images:
        headers(images)
        return images

    first = headers(data.training)
    data = replace(data, shape=decode.common_shape(first) if data.training.encoded else first[0].shape)
    if data.validation is not None:
        checked(data.validation)
    if (test := data.test) is not None:
        data = sets.with_test(data, data.places["test"], lambda: checked(test))
    return replace(data, white_level=white_level.white_level(deep))


def _readable(data: Dataset) -> Dataset:
    """Leave out the images that do not decode. The run is then the one that it would be without their files."""
    skipped: list[Skipped] = []

    def keep(images: Images, part: str) -> Images:
        if not images.encoded:
            return images
        packed = isinstance(images.items[0], Packed)
        paths = list(dict.fromkeys(item.shard for item in images.items) if packed else images.items)
        faults = cache.remembered("unreadable 1", paths, lambda: _faults(images))
        if len(faults) == len(images):
            raise InputError(f"none of the {part} images can be read; {faults[0][1]}")
        skipped.extend(Skipped(images.name(i), data.class_names[images.labels[i]], fault) for i, fault in faults)
        kept = images.select(~np.isin(np.arange(len(images)), [index for index, _ in faults]))
        if part == "training" and len(lost := np.setdiff1d(images.labels, kept.labels)):
            cause = next(fault for index, fault in faults if images.labels[index] == lost[0])
            raise InputError(f"no training image of the class {data.class_names[lost[0]]!r} can be read; {cause}")
        return kept

    training, validation = keep(data.training, "training"), data.validation and keep(data.validation, "validation")
    data = replace(data, training=training, validation=validation)
    if (test := data.test) is not None:
        data = sets.with_test(data, data.places["test"], lambda: keep(test, "test"))
    data = replace(data, skipped=tuple(skipped))
    return data.noting(f"unreadable images are skipped: {len(skipped):,}; {skipped[0].cause}") if skipped else data


def _faults(images: Images) -> list[tuple[int, str]]:
    def fault(index: int) -> str | None:
        try:
            decode.load(images.take(index), 1)
        except decode.UnreadableImage as error:
            return str(error)
        return None

    found: list[tuple[int, str]] = []
    with ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="treadle-check") as pool:
        for start in range(0, len(images), 256):
            part = range(start, min(start + 256, len(images)))
            found += [(index, text) for index, text in zip(part, pool.map(fault, part), strict=True) if text]
    return found
