"""Small datasets on disk. An image's brightness gives its class, so that any model can learn them."""

import gzip
import struct

import numpy as np
from PIL import Image


def write_folders(root, counts, size=(28, 28), mode="L", suffix=".png"):
    """`counts` maps a folder, such as `train/cat`, to its number of images."""
    generator = np.random.default_rng(0)
    classes = sorted({folder.rpartition("/")[2] for folder in counts})
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True)
        level = 200 * classes.index(folder.rpartition("/")[2]) // len(classes)
        for index in range(count):
            pixels = generator.integers(level, level + 50, size, np.uint8)
            Image.fromarray(pixels).convert(mode).save(root / folder / f"{index:03}{suffix}")
    return root


def write_idx(path, array):
    data = struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
