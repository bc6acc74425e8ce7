"""Tells images apart by their content, whatever their names, places and labels are."""

import hashlib
from pathlib import Path

import numpy as np

from treadle.vision.data.dataset import Images, Item, Packed
from treadle.vision.data.decode import UnreadableImage
from treadle.vision.data.decoders import Decoders
from treadle.vision.lineage import DIGEST, Digests


def digests(images: Images, threads: Decoders) -> Digests:
    """Return the start of the SHA-256 of each image's file, or of its pixels if it has no file."""
    found = np.empty(len(images), DIGEST)

    def digest(index: int) -> None:
        found[index] = _sha256(images.take(index))[: DIGEST.itemsize]

    threads.each(digest, len(images))
    return found


def _sha256(item: Item) -> bytes:
    if isinstance(item, np.ndarray):
        return hashlib.sha256(str(item.shape).encode() + item.tobytes()).digest()
    try:
        if isinstance(item, Packed):
            return hashlib.sha256(item.read()[0]).digest()
        with Path(item).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except (OSError, ValueError) as error:
        raise UnreadableImage(f"{item} cannot be read: {getattr(error, 'strerror', None) or error}") from None
