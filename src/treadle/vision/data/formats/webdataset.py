"""Reads WebDataset shards: tar files in which the members of one sample share a name, up to its first dot."""

import json
import lzma
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from treadle.errors import InputError
from treadle.vision.data import labels, listing, names
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import Box, Dataset, ImageSet, ShardItem
from treadle.vision.data.formats import folders, shards
from treadle.vision.data.loading import decode

_LABEL_SUFFIXES = ("cls", "class", "label", "json", "txt")
"""The extensions of a sample's label file, in order of preference."""
_MAX_LABEL_BYTES = 1 << 20
_PEEK_MEMBERS = 200
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")


@dataclass(frozen=True, slots=True)
class _Member(ShardItem):
    name: str

    def read(self) -> tuple[bytes, Sequence[Box]]:
        return self.raw_bytes(), ()

    def __str__(self) -> str:
        return f"{self.name} in {self.shard}"


def has_samples(archive: Path) -> bool:
    """Whether a tar file is a shard, with images beside their labels, and not just a packed folder."""
    images, label_files, folders_seen = set[str](), set[str](), set[str]()
    with suppress(tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError), tarfile.open(archive) as file:
        for count, member in enumerate(file):
            folder, _, name = member.name.lower().rpartition("/")
            stem, _, kind = name.partition(".")
            if stem and names.is_image(name):
                images.add(f"{folder}/{stem}")
                folders_seen.add(folder)
            elif stem and kind in _LABEL_SUFFIXES:
                label_files.add(f"{folder}/{stem}")
            if (stem and kind == "cls") or (f"{folder}/{stem}" in images and f"{folder}/{stem}" in label_files):
                return True
            # A shard's labels may all follow its images, so look on while that is cheap and there is one folder.
            if count > _PEEK_MEMBERS and (len(folders_seen) > 1 or not _is_shard(archive.name)):
                break
    return False


def recognises(path: Path) -> bool:
    """Whether `path` is or has tar shards. False if a subfolder has images: the archive was probably unpacked there."""
    archives, _, _ = shards.find(path, _is_archive)
    if not archives or (path.is_dir() and any(any(folders.training_images(f)) for f in listing.subfolders(path))):
        return False
    if not any(shards.find(path, _is_shard)):
        raise InputError(f"{archives[0]} is compressed, which prevents random access to its images; unpack it")
    return True


def load(path: Path) -> Dataset:
    data = shards.load(path, "WebDataset shards", _is_shard, _index, _classes)
    compressed = _still_compressed(shards.candidates(path, _is_archive)) if path.is_dir() else []
    return data.with_ignored(compressed, "compressed shards must be unpacked first")


def peek_shape(path: Path) -> Shape | None:
    shard = shards.find(path, _is_shard)[0][0]
    members = (member for member, _ in _members(shard) if names.is_image(member.name))
    return decode.peek_shape(_Member(str(shard), member.offset_data, member.size, member.name) for member in members)


def _is_shard(name: str) -> bool:
    return name.lower().endswith(".tar")


def _is_archive(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED))


def _classes(training: shards.Indexes) -> tuple[tuple[str, ...], shards.ToImages]:
    def example(label: str) -> str:
        return next(f"{row[2]} in {shard}" for shard, rows in training for row in rows if row[3] == label)

    counts = Counter(row[3] for _, rows in training for row in rows)
    if label := min(labels.missing_markers(counts), default=None):
        raise InputError(
            f"{example(label)} has the label {label}, which stands for a missing value; "
            "label or remove the image, or rename the class"
        )
    if pair := labels.near_duplicates(class_names := names.sort_classes(counts), cased_letters=True):
        raise InputError(
            f"{example(pair[1])}: {pair[0]!r} and {pair[1]!r} may be one class; spell them alike, or rename one"
        )
    class_index = names.ClassIndex(class_names)

    def to_images(indexes: shards.Indexes) -> ImageSet:
        items = [_Member(shard, *row[:3]) for shard, rows in indexes for row in rows]
        return ImageSet.from_items(items, [class_index(row[3], shard) for shard, rows in indexes for row in rows])

    return class_names, to_images


def _still_compressed(files: Sequence[Path]) -> list[Path]:
    """Return the compressed archives that have no `.tar` file of the same name beside them."""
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
            if names.is_image(name) or kind in _LABEL_SUFFIXES:
                raise InputError(f"{path}: {member.name} is a link; pack it with tar --dereference --hard-dereference")
        elif names.is_image(name):
            if key in images:
                raise InputError(f"{path}: {images[key][2]} and {member.name} are two images in one sample; rename one")
            images[key] = [member.offset_data, member.size, member.name]
        elif kind in _LABEL_SUFFIXES:
            file.seek(member.offset_data)  # tarfile seeks to each header itself.
            content = file.read(min(member.size, _MAX_LABEL_BYTES))
            texts.setdefault(key, {})[kind] = _parse_label(content, kind)
    if orphan := next((key for key, kinds in texts.items() if key not in images and "cls" in kinds), None):
        raise InputError(f"{path}: {orphan.lstrip('/')}.cls has no image of the same name in a supported format")
    for key, row in images.items():
        if not (label := next(filter(None, map(texts.get(key, {}).get, _LABEL_SUFFIXES)), None)):
            raise InputError(f"{path}: {row[2]} has no label; put one in a .cls file of the same name")
        row.append(label)
    return list(images.values())


def _parse_label(content: bytes, kind: str) -> str:
    try:
        text = content.decode("utf-8-sig").strip()
        label = json.loads(text)["label"] if kind == "json" else text
        return "" if label is None else str(label)
    except (ValueError, KeyError, TypeError, RecursionError):
        return ""


def _members(path: Path) -> Iterator[tuple[tarfile.TarInfo, BinaryIO]]:
    """Yield each visible file or link, with the open shard."""
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if not member.isdir() and all(map(names.is_visible, PurePosixPath(member.name).parts)):
                    yield member, file
            # tarfile treats a damaged or missing header as the end of the archive. A true end is a block of zeros.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"there is no header at byte {archive.offset}")
    except tarfile.TarError as error:
        raise InputError(f"{path} is damaged, cut short or not a plain tar file: {error}") from None
