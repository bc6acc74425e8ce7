"""A tiny grey thumbnail of each image, which survives resizing and recompression. They are cached by digest."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError
from xxhash import xxh3_64

from treadle import files
from treadle.vision.data import cache
from treadle.vision.data.dataset import Dataset, ImageSet, Item
from treadle.vision.data.loading import decode

log = logging.getLogger("treadle")

SIDE = 16
_DECODED_SIDE = 64
_ITEMS_AT_ONCE = 1024
_MANY_IMAGES = 5000
_T = TypeVar("_T")

Thumbnails = NDArray[np.uint8]


def of(data: Dataset, images: ImageSet) -> Thumbnails:
    """Return an array of shape [images, SIDE, SIDE]. An unreadable image is black; its reader reports it later."""
    result, missing = np.zeros((len(images), SIDE, SIDE), np.uint8), np.arange(len(images))
    stored = read_cache(data, "thumbnails")
    digests, pixels = stored.get("digests", images.digests[:0]), stored.get("pixels", result[:0])
    if len(digests):
        rows = np.searchsorted(digests, images.digests).clip(max=len(digests) - 1)
        result, missing = pixels[rows], np.flatnonzero(digests[rows] != images.digests)
    if len(missing) > _MANY_IMAGES:
        log.warning("looking for near copies among %s images, which is done once", f"{len(images):,}")
    if len(missing):
        made = in_threads(lambda item: _thumbnail(item, data.white_level), images.take(missing))
        for row, thumbnail in zip(missing, made, strict=True):
            result[row] = thumbnail
        # Keep some of the others, which may belong to the dataset's other sets.
        others = np.flatnonzero(~np.isin(digests, images.digests))[: len(images)]
        digests, rows = np.unique(np.append(images.digests, digests[others]), return_index=True)
        write_cache(data, "thumbnails", {"digests": digests, "pixels": np.concatenate([result, pixels[others]])[rows]})
    return result


def in_threads(function: Callable[[Any], _T], items: Sequence[Any] | NDArray[Any]) -> Iterator[_T]:
    with ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="treadle-thumbnail") as pool:
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            yield from pool.map(function, items[start : start + _ITEMS_AT_ONCE])


def read_cache(data: Dataset, kind: str) -> dict[str, NDArray[Any]]:
    with suppress(OSError, SafetensorError):
        return safetensors.numpy.load_file(_cache_file(data, kind))
    return {}


def write_cache(data: Dataset, kind: str, arrays: dict[str, NDArray[Any]]) -> None:
    with suppress(OSError):
        (entry := _cache_file(data, kind)).parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(entry, safetensors.numpy.save(arrays))


def _cache_file(data: Dataset, kind: str) -> Path:
    key = xxh3_64(os.fsencode(f"{data.root} {data.white_level}")).hexdigest()
    return cache.folder() / "indexes" / f"{key}.{kind}"


def _thumbnail(item: Item, white_level: int) -> Thumbnails:
    try:
        image, _ = decode.load(item, _DECODED_SIDE, white_level, needed=_DECODED_SIDE)
    except decode.UnreadableImage:
        return np.zeros((SIDE, SIDE), np.uint8)
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=8))
