"""Infers the white level of a dataset's 16-bit images. A camera or scanner may use only 8 to 14 of the bits."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress

from treadle.vision.data.dataset import WHITE_16_BIT, ShardItem
from treadle.vision.data.loading import bit_depth, decode

_LEVELS = (*(2**bits - 1 for bits in (8, 10, 12, 14)), WHITE_16_BIT)
_SAMPLE_SIZE = 32
_HASHED_BYTES = 4096


def white_level(items: Sequence[str | ShardItem]) -> int:
    """Return the smallest of `_LEVELS` that no pixel exceeds in a sample of these 16-bit images.

    Half of the sample is the largest files, because images that use more bits compress less. The other half is chosen
    by content hash, so the result does not depend on file names or order.
    """
    keys = {item: _size_and_hash(item) for item in items}
    largest = sorted(keys, key=keys.__getitem__)[-_SAMPLE_SIZE:]
    hashed = sorted(keys, key=lambda item: keys[item][::-1])[-_SAMPLE_SIZE:]
    peak = 0
    for item in dict.fromkeys(largest + hashed):
        # A damaged file is reported later, when it is loaded.
        with suppress(decode.UnreadableImage), decode.opened(item) as (image, _):
            peak = max(peak, int(bit_depth.read_values(image)[0].max()))
        if peak > _LEVELS[-2]:
            return WHITE_16_BIT
    return next(level for level in _LEVELS if peak <= level) if peak else WHITE_16_BIT


def _size_and_hash(item: str | ShardItem) -> tuple[int, int]:
    """Return the file's size and a CRC of its middle, which holds pixels rather than headers."""
    with open(item.shard if isinstance(item, ShardItem) else item, "rb", buffering=0) as file:  # noqa: PTH123
        start, size = (item.offset, item.size) if isinstance(item, ShardItem) else (0, os.fstat(file.fileno()).st_size)
        count = min(size, _HASHED_BYTES)
        file.seek(start + (size - count) // 2)
        return size, zlib.crc32(file.read(count))
