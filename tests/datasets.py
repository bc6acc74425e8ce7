"""Writes small datasets in each format. In `write_folders`, brightness gives the class, so any model can learn it."""

import gzip
import io
import struct
import tarfile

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


def encoded(pixels, kind="png"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def write_cifar(path, pixels, labels, coarse=False):
    rows = (
        bytes([9] * coarse + [label]) + image.transpose(2, 0, 1).tobytes()
        for image, label in zip(pixels, labels, strict=True)
    )
    path.write_bytes(b"".join(rows))


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def write_records(path, examples):
    """Write a TFRecord file without TensorFlow: TensorBoard's record writer, and protobuf's wire format by hand."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def field(number, content):
        return varint(number << 3 | 2) + varint(len(content)) + content

    def feature(value):
        if isinstance(value, bytes):
            return field(1, field(1, value))
        if isinstance(value, list):
            return field(2, field(1, struct.pack(f"<{len(value)}f", *value)))
        return field(3, field(1, varint(int(value))))

    with path.open("wb") as file:
        for example in examples:
            entries = (field(1, field(1, key.encode()) + field(2, feature(value))) for key, value in example.items())
            RecordWriter(file).write(field(1, b"".join(entries)))
