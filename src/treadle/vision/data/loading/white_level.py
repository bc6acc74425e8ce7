"""Finds the value that is white in a set's 16-bit images. A camera or scanner may fill only 8 to 14 of the bits."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress

from treadle.vision.data.dataset import WHITE_16_BIT, Packed
from treadle.vision.data.loading import bit_depth, decode

_LEVELS = (*(2**bits - 1 for bits in (8, 10, 12, 14)), WHITE_16_BIT)
_SAMPLE = 32
_HASHED_BYTES = 4096


def white_level(items: Sequence[str | Packed]) -> int:
    """Return the least level that holds a sample of these 16-bit images, which their names and order do not affect.

    The sample is the largest files, since more bits compress less, and as many again by a hash of their content.
    """
    keys = {item: _size_and_hash(item) for item in items}
    largest = sorted(keys, key=keys.__getitem__)[-_SAMPLE:]
    hashed = sorted(keys, key=lambda item: keys[item][::-1])[-_SAMPLE:]
    peak = 0
    for item in dict.fromkeys(largest + hashed):
        # A damaged file is reported when its turn comes.
        with suppress(decode.UnreadableImage), decode.opened(item) as (image, _):
            peak = max(peak, int(bit_depth.samples(image)[0].max()))
        if peak > _LEVELS[-2]:
            return WHITE_16_BIT
    return next(level for level in _LEVELS if peak <= level) if peak else WHITE_16_BIT


def _size_and_hash(item: str | Packed) -> tuple[int, int]:
    """Hash the middle of the file, where the pixels are."""
    with open(item.shard if isinstance(item, Packed) else item, "rb", buffering=0) as file:  # noqa: PTH123
        start, size = (item.offset, item.size) if isinstance(item, Packed) else (0, os.fstat(file.fileno()).st_size)
        count = min(size, _HASHED_BYTES)
        return size, zlib.crc32(os.pread(file.fileno(), count, start + (size - count) // 2))
