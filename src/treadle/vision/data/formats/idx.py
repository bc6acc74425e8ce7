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
from treadle.vision.data.dataset import Dataset, ImageSet

MAX_UNPACKED_BYTES = 1 << 32
_NAME = re.compile(r"(?!\.).*?(train|t10k|test|val)[a-z]*[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.I)
_UNSIGNED_BYTES = b"\0\0\x08"


def recognises(folder: Path) -> bool:
    return folder.is_dir() and any(listing.files_in(folder, lambda n: "ubyte" in n.lower() and _NAME.fullmatch(n)))


def load(folder: Path) -> Dataset:
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            first = files.setdefault((match[1].lower(), match[2].lower()), path)
            if first.name not in (path.name, path.stem):  # `x` and `x.gz` are the same file.
                raise InputError(f"{folder} holds both {first.name} and {path.name}; keep one set in a folder")

    prefixes = {prefix for prefix, _ in files}
    training = _read_pair(folder, files, "train")
    classes = int(training.labels.max()) + 1

    def read_held_out(prefix: str, title: str) -> ImageSet:
        images = _read_pair(folder, files, prefix)
        if images.items.shape[1:] != training.items.shape[1:]:
            raise InputError(f"the training and {title} images in {folder} differ in size")
        if images.labels.max() >= classes:
            raise InputError(f"{folder} has {title} label {images.labels.max()}, which no training image has")
        return images

    def location(prefix: str) -> str:
        return (files.get((prefix, "images")) or files[prefix, "labels"]).name

    class_names = tuple(map(str, range(classes)))
    data = Dataset(f"IDX files in {folder}", class_names, training, None, places={"train": location("train")})
    if "val" in prefixes:
        data = data.with_validation(location("val"), read_held_out("val", "validation"))
    test = next((prefix for prefix in ("t10k", "test") if prefix in prefixes), None)
    return data.with_test(location(test), lambda: read_held_out(test, "test")) if test else data


def peek_shape(folder: Path) -> Shape | None:
    for path in folder.iterdir():
        if (match := _NAME.fullmatch(path.name)) and match[2].lower() == "images" and path.is_file():
            with _open(path) as (_, shape):
                height, width, channels = (*shape[1:], 1, 1, 1)[:3]
                return height, width, channels
    return None


def read(path: Path) -> NDArray[np.uint8]:
    """Return the file's array: memory-mapped, or read into memory if the file is gzipped."""
    with _open(path) as (file, shape):
        size, gzipped = math.prod(shape), isinstance(file, gzip.GzipFile)
        if not size or (gzipped and size > MAX_UNPACKED_BYTES):
            limit = f"unpack it, since a gzipped file may hold at most {MAX_UNPACKED_BYTES:,}"
            raise InputError(f"{path} declares {size:,} values; {limit if size else 'it is empty'}")
        if gzipped:
            data = np.frombuffer(file.read(size + 1), np.uint8)
        else:
            data = np.asarray(np.memmap(path, np.uint8, "r"))[file.tell() :]
    if len(data) != size:
        raise InputError(f"{path} declares {size:,} values, but holds {'more' if len(data) > size else 'fewer'}")
    return data.reshape(shape)


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield the open file, positioned after its header, and the shape that the header declares."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or not 1 <= magic[3] <= 4:
                raise InputError(f"{path} is not an IDX file of unsigned bytes")
            yield file, struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None


def _read_pair(folder: Path, files: dict[tuple[str, str], Path], prefix: str) -> ImageSet:
    for kind, rank in (("images", 3), ("labels", 1)):
        if (prefix, kind) not in files:
            raise InputError(f"{folder} has IDX files, but no {prefix}-{kind}-idx{rank}-ubyte")
    image_file, label_file = files[prefix, "images"], files[prefix, "labels"]
    pixels, labels = read(image_file), read(label_file)
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        raise InputError(f"{image_file} has shape {pixels.shape}, which is not grey or RGB images")
    if labels.shape != (len(pixels),):
        raise InputError(f"{image_file} has {len(pixels):,} images, but {label_file.name} has shape {labels.shape}")
    return ImageSet(pixels, labels.astype(np.int64))
