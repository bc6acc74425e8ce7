"""Computes each image's digest: a content hash that does not depend on its name, location or label."""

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
from treadle.vision.data.dataset import Dataset, Digests, ImageSet, ShardItem
from treadle.vision.data.loading.decode import UnreadableImage

_READ_BYTES = 1 << 16
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_LARGE_FILE_BYTES = 16 << 10
"""Smaller files are hashed on one thread, uncached: that beats a thread pool, and is about as fast as the cache."""
_FILES_PER_TASK = 256
_MIN_AGE_NS = 2 * 10**9
"""Only files this old get a cached digest, because a change within one clock tick leaves the timestamps the same."""


def with_digests(data: Dataset) -> Dataset:
    """Return the dataset with every image's digest. An unreadable test set is dropped if there is a validation set."""
    training, validation = _with_digests(data.training), data.validation and _with_digests(data.validation)
    data = replace(data, training=training, validation=validation)
    try:
        return replace(data, test=data.test and _with_digests(data.test))
    except UnreadableImage as error:
        if validation is None:
            raise
        return replace(data, test=None).with_note(f"the test set is not used: {error}")


def _with_digests(images: ImageSet) -> ImageSet:
    if images.known_digests is not None:
        return images
    return replace(images, known_digests=_hash_files(images) if images.is_encoded else _hash_pixels(images))


def _hash_pixels(images: ImageSet) -> Digests:
    seed = xxh3_64_intdigest(str(images.items.shape[1:]).encode())
    return np.fromiter((xxh3_64_intdigest(images.take(i).tobytes(), seed) for i in range(len(images))), np.uint64)


def _hash_files(images: ImageSet) -> Digests:
    """Hash encoded images. The digests of large files are cached on disk until the files change."""
    items = images.take(slice(None)).tolist()
    sample = items[:: max(len(items) // 100, 1)]
    size = sum(map(_size, sample)) / len(sample)
    if size < _LARGE_FILE_BYTES or size * len(items) < cache.MIN_BYTES_TO_CACHE:
        return np.fromiter(map(_digest, items), np.uint64, len(items))
    folder = os.path.commonpath([os.path.abspath(_file(item)) for item in sample[:1] + items[-1:]])  # noqa: PTH100
    entry = cache.folder() / "indexes" / f"{xxh3_64(os.fsencode(folder)).hexdigest()}.digests"
    cutoff_ns = time.time_ns() - _MIN_AGE_NS
    keys = np.fromiter((_cache_key(item, cutoff_ns) for item in items), np.uint64, len(items))
    digests, cached = np.zeros(len(items), np.uint64), np.zeros(len(items), bool)
    with suppress(OSError, SafetensorError, LookupError):
        stored = safetensors.numpy.load_file(entry)
        rows = np.searchsorted(stored["stamps"], keys).clip(max=len(stored["stamps"]) - 1)
        digests, cached = stored["digests"][rows], (stored["stamps"][rows] == keys) & (keys != 0)
    if len(missing := np.flatnonzero(~cached)):
        chunks = (missing[start : start + _FILES_PER_TASK] for start in range(0, len(missing), _FILES_PER_TASK))
        pool = ThreadPoolExecutor(thread_name_prefix="treadle-digest")
        try:
            digests[missing] = [*chain.from_iterable(pool.map(lambda ids: [_digest(items[i]) for i in ids], chunks))]
        finally:
            pool.shutdown(cancel_futures=True)
        order = np.argsort(keys)
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(entry, safetensors.numpy.save({"stamps": keys[order], "digests": digests[order]}))
    return digests


def _digest(item: str | ShardItem) -> int:
    try:
        if isinstance(item, ShardItem):
            return xxh3_64_intdigest(item.read()[0])
        digest, file = xxh3_64(), os.open(item, _OPEN_FLAGS)  # The built-in `open` doubles a small file's cost.
        try:
            while block := os.read(file, _READ_BYTES):
                digest.update(block)
        finally:
            os.close(file)
        return digest.intdigest()
    except (OSError, ValueError) as error:
        raise UnreadableImage(item, f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _file(item: str | ShardItem) -> str:
    return item.shard if isinstance(item, ShardItem) else item


def _size(item: str | ShardItem) -> int:
    with suppress(OSError, ValueError):
        return item.size if isinstance(item, ShardItem) else os.stat(item).st_size  # noqa: PTH116
    return 0


def _cache_key(item: str | ShardItem, cutoff_ns: int) -> int:
    """Hash the file's name, inode, size and times. Return 0 if it is missing or has changed after `cutoff_ns`."""
    with suppress(OSError, ValueError):
        stat = os.stat(_file(item))  # noqa: PTH116
        if stat.st_ctime_ns < cutoff_ns:
            text = f"{item} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            return xxh3_64_intdigest(os.fsencode(text))
    return 0
