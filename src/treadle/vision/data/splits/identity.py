"""Tells images apart by their content, whatever their names, places and labels are."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError
from xxhash import xxh3_64, xxh3_64_intdigest

from treadle import files
from treadle.vision.data import cache
from treadle.vision.data.dataset import Dataset, Digests, Images, Packed
from treadle.vision.data.loading.decode import UnreadableImage

_BLOCK = 1 << 16
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_LARGE = 16 << 10
"""Smaller files are read faster by one thread than by several, and about as fast as they are looked up in a cache."""
_CHUNK = 256
_SETTLED_NS = 2 * 10**9
"""A file that has changed more recently may change again within one tick of the file system's clock."""


def identified(data: Dataset) -> Dataset:
    """Give every image its digest."""
    training, validation = _identified(data.training), data.validation and _identified(data.validation)
    data = replace(data, training=training, validation=validation)
    try:
        return replace(data, test=data.test and _identified(data.test))
    except UnreadableImage as error:
        if validation is None:
            raise
        return replace(data, test=None).noting(f"the test set is not used: {error}")


def _identified(images: Images) -> Images:
    return replace(images, known_digests=_of_files(images) if images.encoded else _of_pixels(images))


def _of_pixels(images: Images) -> Digests:
    seed = xxh3_64_intdigest(str(images.items.shape[1:]).encode())
    return np.fromiter((xxh3_64_intdigest(images.take(i).tobytes(), seed) for i in range(len(images))), np.uint64)


def _of_files(images: Images) -> Digests:
    """Large files are read once, and their digests then stay in the cache until the files change."""
    items = images.take(slice(None)).tolist()
    sample = items[:: max(len(items) // 100, 1)]
    size = sum(map(_size, sample)) / len(sample)
    if size < _LARGE or size * len(items) < cache.WORTH_KEEPING:
        return np.fromiter(map(_digest, items), np.uint64, len(items))
    folder = os.path.commonpath([os.path.abspath(_file(item)) for item in sample[:1] + items[-1:]])  # noqa: PTH100
    entry = cache.folder() / "indexes" / f"{xxh3_64(os.fsencode(folder)).hexdigest()}.digests"
    settled = time.time_ns() - _SETTLED_NS
    stamps = np.fromiter((_stamp(item, settled) for item in items), np.uint64, len(items))
    digests, known = np.zeros(len(items), np.uint64), np.zeros(len(items), bool)
    with suppress(OSError, SafetensorError, LookupError):
        stored = safetensors.numpy.load_file(entry)
        places = np.searchsorted(stored["stamps"], stamps).clip(max=len(stored["stamps"]) - 1)
        digests, known = stored["digests"][places], (stored["stamps"][places] == stamps) & (stamps != 0)
    if len(missing := np.flatnonzero(~known)):
        parts = (missing[start : start + _CHUNK] for start in range(0, len(missing), _CHUNK))
        pool = ThreadPoolExecutor(thread_name_prefix="treadle-digest")
        try:
            digests[missing] = [*chain.from_iterable(pool.map(lambda part: [_digest(items[i]) for i in part], parts))]
        finally:
            pool.shutdown(cancel_futures=True)
        order = np.argsort(stamps)
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(entry, safetensors.numpy.save({"stamps": stamps[order], "digests": digests[order]}))
    return digests


def _digest(item: str | Packed) -> int:
    try:
        if isinstance(item, Packed):
            return xxh3_64_intdigest(item.read()[0])
        digest, file = xxh3_64(), os.open(item, _READING)  # For a small file, `open` costs as much as all the rest.
        try:
            while block := os.read(file, _BLOCK):
                digest.update(block)
        finally:
            os.close(file)
        return digest.intdigest()
    except (OSError, ValueError) as error:
        raise UnreadableImage(item, f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _file(item: str | Packed) -> str:
    return item.shard if isinstance(item, Packed) else item


def _size(item: str | Packed) -> int:
    with suppress(OSError, ValueError):
        return item.size if isinstance(item, Packed) else os.stat(item).st_size  # noqa: PTH116
    return 0


def _stamp(item: str | Packed, settled: int) -> int:
    """Return a number that changes whenever the image's file does, or 0 if there is none to rely on."""
    with suppress(OSError, ValueError):
        status = os.stat(_file(item))  # noqa: PTH116
        if status.st_ctime_ns < settled:
            facts = f"{item} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            return xxh3_64_intdigest(os.fsencode(facts))
    return 0
