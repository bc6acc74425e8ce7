"""Nearest neighbours among int8 vectors: exact for a few thousand, and by USearch's HNSW index for more.

The distances are whole numbers and the index is built on one thread, so every machine finds the same neighbours.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

_MAX_EXACT = 8192
_ROWS_AT_ONCE = 512

Neighbours = tuple[NDArray[np.int64], NDArray[np.float32]]


def nearest(vectors: NDArray[np.int8], count: int) -> Neighbours:
    """Return the rows of each vector's `count` nearest others, and their Euclidean distances, nearest first.

    If there are too few, the remaining distances are infinite.
    """
    search = _exact if len(vectors) <= _MAX_EXACT else _in_subprocess
    rows, squares = search(vectors, min(count + 1, len(vectors)))
    squares[rows == np.arange(len(rows))[:, None]] = np.inf
    padding = (0, 0), (0, count + 1 - rows.shape[1])
    rows, squares = np.pad(rows, padding), np.pad(squares, padding, constant_values=np.inf)
    order = np.lexsort((rows, squares))[:, :count]
    return np.take_along_axis(rows, order, 1), np.sqrt(np.take_along_axis(squares, order, 1).clip(min=0))


def _exact(vectors: NDArray[np.int8], count: int) -> Neighbours:
    values = vectors.astype(np.float32)
    norms = np.square(values).sum(1)
    rows, squares = np.empty((len(values), count), np.int64), np.empty((len(values), count), np.float32)
    for start in range(0, len(values), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        block = norms[part, None] + norms - 2 * values[part] @ values.T
        rows[part] = np.argpartition(block, count - 1)[:, :count]
        squares[part] = np.take_along_axis(block, rows[part], 1)
    return rows, squares


def _in_subprocess(vectors: NDArray[np.int8], count: int) -> Neighbours:
    """On Linux, USearch loads an OpenMP runtime with RTLD_GLOBAL, which would replace torch's in this process."""
    with TemporaryDirectory(prefix="treadle-") as folder:
        np.save(Path(folder, "vectors.npy"), vectors)
        argv = [sys.executable, "-P", __file__, folder, str(count)]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise OSError(f"the search for similar images failed: {cause}")
        return np.load(Path(folder, "rows.npy")), np.load(Path(folder, "squares.npy"))


def _search_index(folder: Path, count: int) -> None:
    from usearch.index import BatchMatches, Index

    vectors = np.load(folder / "vectors.npy")
    index = Index(ndim=vectors.shape[1], metric="l2sq", dtype="i8", expansion_add=64, expansion_search=48)
    index.add(np.arange(len(vectors)), vectors, threads=1)
    matches = index.search(vectors, count)
    assert isinstance(matches, BatchMatches)
    is_found = np.arange(count) < matches.counts[:, None]
    np.save(folder / "rows.npy", np.where(is_found, matches.keys.astype(np.int64), 0))
    np.save(folder / "squares.npy", np.where(is_found, matches.distances, np.inf).astype(np.float32))


if __name__ == "__main__":
    _search_index(Path(sys.argv[1]), int(sys.argv[2]))
