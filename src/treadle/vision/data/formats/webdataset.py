"""WebDataset shards: tar files in which a sample's files share their name, up to its first dot."""

import json
import os
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from treadle.errors import InputError
from treadle.vision.data import labels, listing, names
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import Box, Dataset, Images, Packed
from treadle.vision.data.formats import folders, sets, shards
from treadle.vision.data.loading import decode

_LABEL_FILES = ("cls", "class", "label", "json", "txt")
"""Earlier ones are preferred."""
_MAX_LABEL_BYTES = 1 << 20
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")


@dataclass(frozen=True, slots=True)
class _Member(Packed):
    name: str

    def read(self) -> tuple[bytes, Sequence[Box]]:
        return self.stored(), ()

    def __str__(self) -> str:
        return f"{self.name} in {self.shard}"


def recognises(path: Path) -> bool:
    """An archive beside the images that came out of it is not a shard."""
    packed, _, _ = shards.find(path, _is_archive)
    if not packed or (path.is_dir() and any(next(folders.training_images(f), None) for f in listing.subfolders(path))):
        return False
    if not any(shards.find(path, _is_shard)):
        raise InputError(f"{packed[0]} is compressed, so its images cannot be read in any order; unpack it")
    return True


def load(path: Path) -> Dataset:
    training_shards, validation_shards, test_shards = found = shards.find(path, _is_shard)
    training, validation = (shards.indexes(paths, _index) for paths in (training_shards, validation_shards))
    class_names = _class_names(training)
    number = names.Numbers(class_names)

    def images(indexes: list[tuple[str, shards.Index]]) -> Images:
        items = [_Member(shard, *row[:3]) for shard, rows in indexes for row in rows]
        return Images.of(items, [number(row[3], shard) for shard, rows in indexes for row in rows])

    notes = shards.gaps(found)
    if path.is_dir() and (packed := _still_compressed(shards.candidates(path, _is_archive))):
        notes.append(f"compressed files are left out until they are unpacked: {len(packed):,}, such as {packed[0]}")
    held = sets.Part(shards.place(validation_shards, path), images(validation)) if validation else None
    trained = sets.Part(shards.place(training_shards, path), images(training))
    data = sets.dataset(f"WebDataset shards in {path}", class_names, trained, held, notes)
    if not test_shards:
        return data
    return sets.with_test(data, shards.place(test_shards, path), lambda: images(shards.indexes(test_shards, _index)))


def peek_shape(path: Path) -> Shape | None:
    shard = shards.find(path, _is_shard)[0][0]
    members = (member for member, _ in _members(shard) if names.is_image(member.name))
    items = [_Member(str(shard), member.offset_data, member.size, member.name) for member in islice(members, 16)]
    return decode.suitable_shape(items) if items else None


def _is_shard(name: str) -> bool:
    return name.lower().endswith(".tar")


def _is_archive(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED))


def _class_names(training: list[tuple[str, shards.Index]]) -> tuple[str, ...]:
    def example(label: str) -> str:
        return next(f"{row[2]} in {shard}" for shard, rows in training for row in rows if row[3] == label)

    counts = Counter(row[3] for _, rows in training for row in rows)
    if label := min(labels.missing(counts), default=None):
        raise InputError(
            f"{example(label)} has the label {label}, which stands for a missing value; "
            "label or remove the image, or rename the class"
        )
    if twins := labels.twins(class_names := names.ordered(counts), letters=True):
        raise InputError(
            f"{example(twins[1])}: {twins[0]!r} and {twins[1]!r} may be one class; spell them alike, or rename one"
        )
    return class_names


def _still_compressed(files: Sequence[Path]) -> list[Path]:
    """Return the archives that have no plain shard of the same name beside them."""
    present = {str(file).lower() for file in files}
    return [
        file
        for file in files
        for suffix in _COMPRESSED
        if (name := str(file).lower()).endswith(suffix) and f"{name.removesuffix(suffix)}.tar" not in present
    ]


def _index(path: Path) -> shards.Index:
    """Return each image's offset, size, name and label."""
    images: dict[str, list[Any]] = {}
    texts: dict[str, dict[str, str]] = {}
    for member, file in _members(path):
        folder, _, name = member.name.rpartition("/")
        stem, _, kind = name.partition(".")
        key, kind = f"{folder}/{stem}", kind.lower()
        if not member.isfile():
            if names.is_image(name) or kind in _LABEL_FILES:
                raise InputError(f"{path}: {member.name} is a link; pack it with tar --dereference --hard-dereference")
        elif names.is_image(name):
            if key in images:
                raise InputError(f"{path}: {images[key][2]} and {member.name} are one sample, which may have one image")
            images[key] = [member.offset_data, member.size, member.name]
        elif kind in _LABEL_FILES:
            content = os.pread(file, min(member.size, _MAX_LABEL_BYTES), member.offset_data)
            texts.setdefault(key, {})[kind] = _label(content, kind)
    if lone := next((key for key, kinds in texts.items() if key not in images and "cls" in kinds), None):
        raise InputError(f"{path}: {lone.lstrip('/')}.cls has no image of the same name, in a format that can be read")
    for key, row in images.items():
        if not (label := next(filter(None, map(texts.get(key, {}).get, _LABEL_FILES)), None)):
            raise InputError(f"{path}: {row[2]} has no label; put one in a .cls file of the same name")
        row.append(label)
    return list(images.values())


def _label(content: bytes, kind: str) -> str:
    try:
        text = content.decode("utf-8-sig").strip()
        label = json.loads(text)["label"] if kind == "json" else text
        return "" if label is None else str(label)
    except (ValueError, KeyError, TypeError, RecursionError):
        return ""


def _members(path: Path) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Yield each visible file or link, with the shard's file descriptor."""
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if not member.isdir() and all(map(names.is_visible, PurePosixPath(member.name).parts)):
                    yield member, file.fileno()
            # tarfile takes a damaged or missing header for the end. The real end is a block of zeros.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"there is no header at byte {archive.offset}")
    except tarfile.TarError as error:
        raise InputError(f"{path} is damaged, cut short or not a plain tar file: {error}") from None
