"""Finds the pictures that are blank, and those that are unlike any other."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from treadle.vision.audit.findings import Finding, Pool
from treadle.vision.data.loading import decode
from treadle.vision.data.similarity import neighbours, thumbnails

_BLANK_RANGE = 12
"""The most that a blank picture's pixels differ, out of 255, once it is reduced to `_BLANK_SIDE`."""
_BLANK_SIDE = 128
_NEIGHBOURS = 10
"""Fewer strangers than this do not hide each other."""
_MIN_IMAGES = 2 * _NEIGHBOURS
_MIN_DEVIATIONS = 2.5
_FEATURE_SCALE = 24


def unreadable(pool: Pool) -> Iterator[Finding]:
    for row, skipped in enumerate(pool.data.skipped):
        yield Finding("unreadable", row, 1.0, skipped.cause.removeprefix(skipped.name).strip(), "drop")


def blanks(pool: Pool) -> Iterator[Finding]:
    images = pool.images
    pixels = thumbnails.of(pool.data, images) if images.is_encoded else images.items
    rows = np.flatnonzero(np.ptp(pixels, (1, 2)).reshape(len(images), -1).max(1) <= _BLANK_RANGE)

    def colour(row: int) -> str | None:
        try:
            image, _ = decode.load(images.take(row), _BLANK_SIDE, pool.data.white_level)
        except decode.UnreadableImage:
            return None
        image.thumbnail((_BLANK_SIDE, _BLANK_SIDE))
        values = np.asarray(image.convert("RGB"))
        is_blank = np.ptp(values, (0, 1)).max() <= _BLANK_RANGE
        return bytes(np.median(values, (0, 1)).astype(np.uint8)).hex() if is_blank else None

    for row, found in zip(rows.tolist(), thumbnails.in_threads(colour, rows), strict=True):
        if found:
            yield Finding("blank", row, 1.0, f"all of one colour, #{found}")


def directions(features: NDArray[np.float32]) -> NDArray[np.int8]:
    """Scale each row of features to one length, in a quarter of the memory."""
    scale = np.sqrt(np.square(features).mean(1, keepdims=True)).clip(min=1e-20)
    return (features * (_FEATURE_SCALE / scale)).round().clip(-127, 127).astype(np.int8)


def outliers(pool: Pool, vectors: NDArray[np.int8]) -> Iterator[Finding]:
    """Compare each picture's distance from its tenth nearest with the usual one. Copies count once."""
    _, first, inverse = np.unique(pool.images.copy_keys, return_index=True, return_inverse=True)
    if len(first) < _MIN_IMAGES:
        return
    distances = neighbours.nearest(vectors[first], _NEIGHBOURS)[1]
    distances = np.max(distances, 1, initial=0, where=np.isfinite(distances))
    usual = np.median(distances)
    spread = max(1.4826 * np.median(np.abs(distances - usual)), 0.02 * usual, 1e-6)
    deviations = ((distances - usual) / spread)[inverse]
    for row in np.flatnonzero(deviations >= _MIN_DEVIATIONS).tolist():
        detail = f"{deviations[row]:.1f} standard deviations further from its nearest images than is usual"
        yield Finding("outlier", row, float(1 - _MIN_DEVIATIONS / 2 / deviations[row]), detail)
