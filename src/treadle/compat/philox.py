"""The random numbers of TensorFlow 2.6's CPU kernels, which come from Philox4x32-10."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BLOCKS_PER_VALUE = 256
"""A TensorFlow kernel advances its counter by this many blocks for each value that it returns."""

_LOW_32 = 0xFFFFFFFF
_CHUNK = 2**13  # Blocks computed at a time, few enough to stay in the CPU's cache.
_WORDS_CHUNK = 2**8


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

    def each_word(self) -> Iterator[int]:
        for start in itertools.count(0, _WORDS_CHUNK):
            yield from self._blocks(np.arange(start, start + _WORDS_CHUNK)).ravel().tolist()

    def uniform(self, count: int, bits: int) -> Array:
        """`bits` is the length of the mantissa. A float64 takes two words, and any other type one."""
        return _generate(count, lambda indices: _unit_floats(self._blocks(indices), bits), _per_block(bits))

    def normal(self, count: int, bits: int) -> Array:
        return _generate(count, lambda indices: self._normal(indices, bits), _per_block(bits))

    def truncated_normal(self, count: int, bits: int) -> Array:
        return _generate(count, lambda groups: self._truncated(groups, bits), _per_block(bits))

    def _truncated(self, groups: Array, bits: int) -> Array:
        """Return a block's worth of normal samples in (-2, 2) per group, by rejection from that group's own blocks."""
        size = _per_block(bits)
        values, filled = np.zeros((len(groups), size)), np.zeros(len(groups), int)
        for block in itertools.count():
            if not len(rows := np.flatnonzero(filled < size)):
                break
            for samples in self._normal(BLOCKS_PER_VALUE * size // 4 * groups[rows] + block, bits).T:
                keep = (np.abs(samples) < 2) & (filled[rows] < size)
                values[rows[keep], filled[rows[keep]]] = samples[keep]
                filled[rows[keep]] += 1
        return values

    def _normal(self, indices: Array, bits: int) -> Array:
        """The Box-Muller transform, applied to each pair of uniform values."""
        uniform = _unit_floats(self._blocks(indices), bits)
        radius = np.sqrt(-2 * np.log(np.maximum(uniform[:, ::2], 1e-7)))
        angle = (2 * math.pi * uniform[:, 1::2].astype(np.float64)).astype(uniform.dtype)
        return np.stack([radius * np.sin(angle), radius * np.cos(angle)], 2).reshape(uniform.shape)

    def _blocks(self, indices: Array) -> Array:
        counters: Array = indices.astype(np.uint64) + np.uint64(self.start)
        lanes: Array = np.full_like(counters, self.lane)
        a, b, c, d = counters & _LOW_32, counters >> 32, lanes & _LOW_32, lanes >> 32
        for step in range(10):
            key_a, key_c = (self.key + step * 0x9E3779B9) & _LOW_32, ((self.key >> 32) + step * 0xBB67AE85) & _LOW_32
            first, second = a * 0xD2511F53, c * 0xCD9E8D57
            a, b, c, d = (second >> 32) ^ b ^ key_a, second & _LOW_32, (first >> 32) ^ d ^ key_c, first & _LOW_32
        return np.stack([a, b, c, d], 1).astype("<u4")


def _per_block(bits: int) -> int:
    return 2 if bits > 32 else 4


def _unit_floats(words: Array, bits: int) -> Array:
    if bits > 32:
        return ((words[:, ::2] & (2 ** (bits - 32) - 1)) * 2.0**32 + words[:, 1::2]) / 2**bits
    return (words & (2**bits - 1)).astype(np.float32) / 2**bits


def _generate(count: int, make: Callable[[Array], Array], per_block: int = 4) -> Array:
    groups = max(math.ceil(count / per_block), 1)
    parts = [make(np.arange(start, min(start + _CHUNK, groups))) for start in range(0, groups, _CHUNK)]
    return np.concatenate(parts).ravel()[:count]
