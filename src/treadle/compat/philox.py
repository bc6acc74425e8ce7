"""The random numbers of TensorFlow 2.6's CPU kernels, which come from Philox4x32-10."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BLOCKS_PER_VALUE = 256
"""A TensorFlow kernel advances its counter by this many blocks for each value that it returns."""

_LOW_32 = 0xFFFFFFFF
_CHUNK = 2**13  # Blocks computed at a time, few enough to stay in the CPU's cache.


@dataclass(frozen=True)
class Stream:
    """A sequence of blocks of four 32-bit words. The 128-bit counter of block n is (`start` + n, `lane`)."""

    key: int
    lane: int
    start: int = 0

    @classmethod
    def stateless(cls, first: int, second: int) -> "Stream":
        """Return the stream of a `tf.random.stateless_*` operation. Its key and lane are a hash of the two seeds."""
        mixed = cls(0x02461E29_3EC8F720, second % 2**64, first % 2**64)._blocks(np.arange(1))
        key, lane = mixed.view("<u8")[0].tolist()
        return cls(key, lane)

    def words(self, count: int) -> Array:
        return _generate(count, self._blocks)

    def uniform(self, count: int, *, half: bool = False) -> Array:
        return _generate(count, lambda indices: _unit_floats(self._blocks(indices), 10 if half else 23))

    def normal(self, count: int) -> Array:
        return _generate(count, self._normal)

    def truncated_normal(self, count: int) -> Array:
        return _generate(count, self._truncated)

    def _truncated(self, groups: Array) -> Array:
        """Return four normal samples in (-2, 2) per group, by rejection sampling from that group's own blocks."""
        values, filled = np.zeros((len(groups), 4), np.float32), np.zeros(len(groups), int)
        for block in itertools.count():
            if not len(rows := np.flatnonzero(filled < 4)):
                break
            for samples in self._normal(BLOCKS_PER_VALUE * groups[rows] + block).T:
                keep = (np.abs(samples) < 2) & (filled[rows] < 4)
                values[rows[keep], filled[rows[keep]]] = samples[keep]
                filled[rows[keep]] += 1
        return values

    def _normal(self, indices: Array) -> Array:
        """The Box-Muller transform, applied to each pair of words."""
        uniform = _unit_floats(self._blocks(indices), 23)
        radius = np.sqrt(-2 * np.log(np.maximum(uniform[:, ::2], 1e-7)))
        angle = (2 * math.pi * uniform[:, 1::2].astype(np.float64)).astype(np.float32)
        return np.stack([radius * np.sin(angle), radius * np.cos(angle)], 2).reshape(-1, 4)

    def _blocks(self, indices: Array) -> Array:
        counters: Array = indices.astype(np.uint64) + np.uint64(self.start)
        lanes: Array = np.full_like(counters, self.lane)
        a, b, c, d = counters & _LOW_32, counters >> 32, lanes & _LOW_32, lanes >> 32
        for step in range(10):
            key_a, key_c = (self.key + step * 0x9E3779B9) & _LOW_32, ((self.key >> 32) + step * 0xBB67AE85) & _LOW_32
            first, second = a * 0xD2511F53, c * 0xCD9E8D57
            a, b, c, d = (second >> 32) ^ b ^ key_a, second & _LOW_32, (first >> 32) ^ d ^ key_c, first & _LOW_32
        return np.stack([a, b, c, d], 1).astype("<u4")


def _unit_floats(words: Array, bits: int) -> Array:
    return (words & (2**bits - 1)).astype(np.float32) / 2**bits


def _generate(count: int, make: Callable[[Array], Array]) -> Array:
    groups = max(math.ceil(count / 4), 1)
    parts = [make(np.arange(start, min(start + _CHUNK, groups))) for start in range(0, groups, _CHUNK)]
    return np.concatenate(parts).ravel()[:count]
