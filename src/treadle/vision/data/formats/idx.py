"""IDX files, the format of MNIST: plain or gzipped unsigned bytes."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data import listing
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import Dataset, Images
from treadle.vision.data.formats import sets

MAX_UNPACKED_BYTES = 1 << 32
_NAME = re.compile(r"(?!\.).*?(train|t10k|test|val)[a-z]*[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.I)
_UNSIGNED_BYTES = b"\0\0\x08"


def recognises(folder: Path) -> bool:
    return folder.is_dir() and any(
        listing.files_in(folder, lambda name: "ubyte" in name.lower() and _NAME.fullmatch(name))
    )


def load(folder: Path) -> Dataset:
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            first = files.setdefault((match[1].lower(), match[2].lower()), path)
            if first.name not in (path.name, path.stem):  # A file beside its own archive is no rival.
                raise InputError(f"{folder} holds both {first.name} and {path.name}; keep one set in a folder")

    parts = {part for part, _ in files}
    training = _read_pair(folder, files, "train")
    classes = int(training.labels.max()) + 1

    def held_out(part: str, title: str) -> Images:
        images = _read_pair(folder, files, part)
        if images.items.shape[1:] != training.items.shape[1:]:
            raise InputError(f"the training and {title} images in {folder} differ in size")
        if images.labels.max() >= classes:
            raise InputError(f"{folder} has {title} label {images.labels.max()}, but no such training image")
        return images

    def place(part: str) -> str:
        return (files.get((part, "images")) or files[part, "labels"]).name

    validation = sets.Part(place("val"), held_out("val", "validation")) if "val" in parts else None
    class_names = tuple(map(str, range(classes)))
    data = sets.dataset(f"IDX files in {folder}", class_names, sets.Part(place("train"), training), validation)
    test = next((part for part in ("t10k", "test") if part in parts), None)
    return sets.with_test(data, place(test), lambda: held_out(test, "test")) if test else data


def peek_shape(folder: Path) -> Shape | None:
    for path in folder.iterdir():
        if (match := _NAME.fullmatch(path.name)) and match[2].lower() == "images" and path.is_file():
            with _opened(path) as (_, shape):
                height, width, channels = (*shape[1:], 1, 1, 1)[:3]
                return height, width, channels
    return None


def read(path: Path) -> NDArray[np.uint8]:
    """Map a plain file, and read a gzipped one into memory."""
    with _opened(path) as (file, shape):
        size, packed = math.prod(shape), isinstance(file, gzip.GzipFile)
        if not size or (packed and size > MAX_UNPACKED_BYTES):
            limit = f"unpack it, since a gzipped file may hold {MAX_UNPACKED_BYTES:,}"
            raise InputError(f"{path} declares {size:,} values; {limit if size else 'it is empty'}")
        if packed:
            data = np.frombuffer(file.read(size + 1), np.uint8)
        else:
            data = np.asarray(np.memmap(path, np.uint8, "r"))[file.tell() :]
    if len(data) != size:
        raise InputError(f"{path} declares {size:,} values, but holds {'more' if len(data) > size else 'fewer'}")
    return data.reshape(shape)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield the file, at its first value, and the shape that it declares."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or not 1 <= magic[3] <= 4:
                raise InputError(f"{path} is not an IDX file of unsigned bytes")
            yield file, struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None


def _read_pair(folder: Path, files: dict[tuple[str, str], Path], part: str) -> Images:
    for kind, rank in (("images", 3), ("labels", 1)):
        if (part, kind) not in files:
            raise InputError(f"{folder} has IDX files, but no {part}-{kind}-idx{rank}-ubyte")
    image_file, label_file = files[part, "images"], files[part, "labels"]
    pixels, labels = read(image_file), read(label_file)
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        raise InputError(f"{image_file} has shape {pixels.shape}, which is not grey or RGB images")
    if labels.shape != (len(pixels),):
        raise InputError(f"{image_file} has {len(pixels):,} images, but {label_file.name} has shape {labels.shape}")
    return Images(pixels, labels.astype(np.int64))
