"""Finds the images that are resized or recompressed copies of each other.

Thumbnails propose pairs, and a closer look at the two files decides. Pictures that merely resemble each other, such as
frames from a fixed camera, are told from copies by being about as near to many others as to each other.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from treadle.vision.data.dataset import Dataset, Digests, ImageSet, Item
from treadle.vision.data.loading import decode
from treadle.vision.data.similarity import neighbours, thumbnails
from treadle.vision.data.splits.sampling import Indices, strata

MAX_COPIES = 16
"""The most distinct files that count as copies of one image."""
MIN_SIDE = 48
"""Smaller pictures have too little detail to tell a copy from a look-alike. A copy may be half this size."""
_SEVERAL = 4
_MIN_CONTRAST = 1.0
"""The standard deviation of a thumbnail, in grey levels, below which it is flat."""
_NORM = 256
_MAX_DISTANCE = 0.25 * _NORM
_MAX_DISTANCE_RATIO = 0.5
"""A copy is at most this far away, relative to the `MAX_COPIES`-th nearest image."""
_LOADED_SIDE, _COMPARED_SIDES = 128, (12, 48)
_MAX_EDGE_ERROR = 0.2
_MAX_GREY_ERROR, _MAX_COLOUR_ERROR = 32, 40


def with_keys(data: Dataset, images: ImageSet) -> ImageSet:
    """Return `images`, which are from `data`, with the `copy_keys` that their near copies share."""
    if images.known_copy_keys is not None or not images.is_encoded or min(data.shape[:2]) < MIN_SIDE:
        return images
    digests, first, inverse = np.unique(images.digests, return_index=True, return_inverse=True)
    stored = thumbnails.read_cache(data, "copies")
    if "digests" not in stored or not np.array_equal(stored["digests"], digests):
        stored = {"digests": digests, "keys": _keys(data, images.select(first))}
        thumbnails.write_cache(data, "copies", stored)
    keys = np.where(_fill_a_class(stored["keys"], strata(images.labels)[first]), digests, stored["keys"])
    return replace(images, known_copy_keys=keys[inverse])


def _fill_a_class(keys: Digests, classes: Indices) -> NDArray[np.bool_]:
    """Return which images are in a set of several that is most of their class. That is how the class looks."""
    key_and_class = np.unique(keys, return_inverse=True)[1] * (classes.max() + 1) + classes
    _, inverse, counts = np.unique(key_and_class, return_inverse=True, return_counts=True)
    sizes = np.bincount(classes)[classes]
    return (counts[inverse] >= _SEVERAL) & (2 * counts[inverse] > sizes) & (sizes < len(keys))


def _keys(data: Dataset, images: ImageSet) -> Digests:
    """Return, for each of these distinct images, the lowest digest among its near copies."""

    @lru_cache(1024)
    def load(row: int) -> tuple[int, Image.Image]:
        return _load(images.take(row), data.white_level)

    pairs = _candidates(thumbnails.of(data, images))
    verdicts = thumbnails.in_threads(lambda pair: _are_copies(*load(pair[0]), *load(pair[1])), pairs)
    keys, members = images.digests.copy(), dict[int, frozenset[int]]()
    for pair, is_copy in zip(pairs, verdicts, strict=True):
        joined = frozenset[int]().union(*(members.get(row, {row}) for row in pair))
        if is_copy and len(joined) <= MAX_COPIES:  # The limit ends a chain, such as the frames of a slow video.
            members |= dict.fromkeys(joined, joined)
            keys[[*joined]] = keys[[*joined]].min()
    return keys


def _candidates(pixels: thumbnails.Thumbnails) -> list[list[int]]:
    """Return the pairs of rows that may be copies, the nearest first."""
    half = thumbnails.SIDE // 2
    vectors = pixels.reshape(-1, half, 2, half, 2).sum((2, 4), np.float32).reshape(-1, half * half) / 4
    vectors -= vectors.mean(1, keepdims=True)
    contrast = np.sqrt(np.square(vectors, dtype=np.float64).mean(1)).astype(np.float32)
    if len(rows := np.flatnonzero(contrast >= _MIN_CONTRAST)) < 2:
        return []
    vectors = vectors[rows] * (_NORM / half / contrast[rows, None])
    others, distances = neighbours.nearest(vectors.round().clip(-127, 127).astype(np.int8), MAX_COPIES)
    own, rank = np.nonzero(distances < np.minimum(_MAX_DISTANCE, _MAX_DISTANCE_RATIO * distances[:, -1:]))
    pairs, first = np.unique(np.sort(np.stack([own, others[own, rank]], 1)), axis=0, return_index=True)
    return rows[pairs[np.argsort(distances[own, rank][first], kind="stable")]].tolist()


def _load(item: Item, white_level: int) -> tuple[int, Image.Image]:
    """Return the image's shorter side, up to a few hundred pixels, and a small square version of it."""
    try:
        image, _ = decode.load(item, 2 * _LOADED_SIDE, white_level)
    except decode.UnreadableImage:
        return 0, Image.Image()
    return min(image.size), image.convert("RGB").resize((_LOADED_SIDE, _LOADED_SIDE), Image.Resampling.BICUBIC)


def _are_copies(side: int, image: Image.Image, other_side: int, other: Image.Image) -> bool:
    if max(side, other_side) < MIN_SIDE or min(side, other_side) < MIN_SIDE // 2:
        return False
    # Compare well below the smaller one's resolution, where resampling and JPEG's blocks leave little trace.
    size = int(np.clip(min(side, other_side) // 4, *_COMPARED_SIDES))
    edges, grey, colour = _errors(*(x.resize((size, size), Image.Resampling.BILINEAR) for x in (image, other)))
    return edges <= _MAX_EDGE_ERROR and grey <= _MAX_GREY_ERROR and colour <= _MAX_COLOUR_ERROR


def _errors(*pair: Image.Image) -> tuple[float, int, int]:
    """Return the edges' relative difference, and the largest differences in grey and in colour at any one place."""
    grey = np.stack([np.asarray(image.convert("L")) for image in pair]).astype(np.int64)
    colours = np.stack([np.asarray(image.reduce(2)) for image in pair]).astype(np.int64)
    edges = (2 * _edge_energy(grey[0] - grey[1]) / max(_edge_energy(grey), 1)) ** 0.5
    return edges, int(np.ptp(grey, 0).max()), int(np.ptp(colours, 0).max())


def _edge_energy(grey: NDArray[np.int64]) -> int:
    return sum(int(np.square(np.diff(grey, axis=axis)).sum()) for axis in (-1, -2))
