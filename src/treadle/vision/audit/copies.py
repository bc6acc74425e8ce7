"""Turns each set of copies into findings: duplicates, conflicting labels, and leaks between the dataset's sets."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from treadle.vision.audit.findings import Finding, Pool, Problem
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading import decode

_NEAR_COPY_SCORE = 0.99


def find(pool: Pool) -> Iterator[Finding]:
    images = pool.images
    _, inverse, counts = np.unique(images.copy_keys, return_inverse=True, return_counts=True)
    copies: dict[int, list[int]] = {}
    for row in np.flatnonzero(counts[inverse] > 1).tolist():
        copies.setdefault(inverse[row], []).append(row)
    for rows in copies.values():
        yield from _among(pool, rows)


def _among(pool: Pool, rows: list[int]) -> Iterator[Finding]:
    """Take the largest picture for the original. In each set, the first under each label is no duplicate."""
    images, sets = pool.images, pool.set_numbers
    size = cache(lambda row: _size(images, row))
    if len(np.unique(images.digests[rows])) > 1:
        rows = sorted(rows, key=lambda row: -size(row)[0] * size(row)[1])
    labels = {row: images.labels[row].tobytes() for row in rows}
    earliest = min(rows, key=sets.__getitem__)
    second = next((row for row in rows if labels[row] != labels[rows[0]]), None)

    def finding(problem: Problem, row: int, other: int) -> Finding:
        if images.digests[row] == images.digests[other]:
            return Finding(problem, row, 1.0, "identical", other=other)
        detail = "near copy, {}x{} against {}x{}".format(*size(row), *size(other))
        return Finding(problem, row, _NEAR_COPY_SCORE, detail, other=other)

    firsts: dict[tuple[int, bytes], int] = {}
    for row in rows:
        if second is not None:
            yield finding("conflict", row, second if labels[row] == labels[rows[0]] else rows[0])
        if sets[row] != sets[earliest]:
            yield finding("leak", row, earliest)
        if (first := firsts.setdefault((sets[row], labels[row]), row)) != row:
            yield finding("duplicate", row, first)


def _size(images: ImageSet, row: int) -> tuple[int, int]:
    with suppress(decode.UnreadableImage):
        height, width, _ = decode.read_header(images.take(row)).shape
        return width, height
    return 0, 0
