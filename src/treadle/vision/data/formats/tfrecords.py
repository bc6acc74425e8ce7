"""ImageNet's TFRecord shards, read without TensorFlow.

A record is its length (8 bytes), that length's checksum (4), a `tf.train.Example`, and the example's checksum (4).
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from treadle.errors import InputError
from treadle.vision.data import names
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import Box, Dataset, ImageSet, ShardItem
from treadle.vision.data.formats import shards
from treadle.vision.data.loading import decode

MAX_CLASSES = 1 << 20
_NAME = re.compile(r".*(\d-of-\d+|\.tfrec(ords?)?)", re.I)
_IMAGE, _LABEL, _TEXT = "image/encoded", "image/class/label", "image/class/text"
_SCHEMA = """
name: "example.proto"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "integers" number: 3 type_name: "Integers" }
}
message_type {
  name: "Entry" field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))


@dataclass(frozen=True, slots=True)
class _Record(ShardItem):
    def read(self) -> tuple[bytes, Sequence[Box]]:
        try:
            features = _features(self.raw_bytes())
            image = features[_IMAGE].bytes.value[0]
        except (DecodeError, LookupError):
            raise ValueError("the shard has changed since it was indexed") from None
        sides = (features.get(f"image/object/bbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
        return image, list(zip(*(side.floats.value if side else () for side in sides), strict=False))

    def __str__(self) -> str:
        return f"{self.shard} at byte {self.offset}"


def recognises(path: Path) -> bool:
    return any(shards.find(path, _is_shard))


def load(path: Path) -> Dataset:
    return shards.load(path, "TFRecords", _is_shard, _index, _classes)


def peek_shape(path: Path) -> Shape | None:
    shard = shards.find(path, _is_shard)[0][0]
    return decode.peek_shape(_Record(str(shard), offset, len(data)) for offset, data in _records(shard))


def _classes(training: shards.Indexes) -> tuple[tuple[str, ...], shards.ToImages]:
    texts = {label: text for _, rows in training for _, _, label, text in rows if text is not None}
    # ImageNet's labels start at 1, which keeps 0 for a background class that no image has.
    first, last = min(min(texts), 1), max(texts)
    counts = Counter(texts.values())
    # A repeated name gets its index appended: ImageNet has two classes called crane.
    class_names = tuple(
        text if (text := texts.get(label)) and counts[text] == 1 else f"{text or ''} {label - first}".strip()
        for label in range(first, last + 1)
    )

    def to_images(indexes: shards.Indexes) -> ImageSet:
        for shard, rows in indexes:
            for _, _, label, _ in rows:
                if not first <= label <= last:
                    raise InputError(f"{shard} has the label {label}, but the training labels are {first} to {last}")
        items = [_Record(shard, offset, size) for shard, rows in indexes for offset, size, _, _ in rows]
        return ImageSet.from_items(items, [row[2] - first for _, rows in indexes for row in rows])

    return class_names, to_images


def _is_shard(name: str) -> bool:
    return not names.is_image(name) and bool(_NAME.fullmatch(name))


def _index(path: Path) -> shards.Index:
    """Return each record's offset, size, label and class name. The name is None after a label's first record."""
    rows, seen = [], set()
    for offset, data in _records(path):
        try:
            features = _features(data)
            (label,), (_,) = features[_LABEL].integers.value, features[_IMAGE].bytes.value
        except (DecodeError, KeyError, ValueError):
            raise InputError(f"{path}: the record at byte {offset} needs one {_IMAGE} and one {_LABEL}") from None
        if not 0 <= label <= MAX_CLASSES:
            raise InputError(f"{path}: the record at byte {offset} has the label {label}; use 1 to {MAX_CLASSES:,}")
        text = b"".join(features[_TEXT].bytes.value).decode(errors="replace") if _TEXT in features else ""
        rows.append([offset, len(data), label, None if label in seen else text])
        seen.add(label)
    return rows


def _records(path: Path) -> Iterator[tuple[int, bytes]]:
    end = path.stat().st_size
    with path.open("rb") as file:
        while (start := file.tell()) < end:
            head = file.read(12)
            if head[8:] != _checksum(head[:8]):
                if not start and head[:2] == b"\x1f\x8b":  # The magic number of gzip.
                    raise InputError(f"{path} is compressed; unpack it")
                raise InputError(f"{path} is damaged at byte {start}")
            if start + 16 + (size := struct.unpack("<Q", head[:8])[0]) > end:
                raise InputError(f"{path} is cut short, in the record at byte {start}")
            data = file.read(size)
            if file.read(4) != _checksum(data):
                raise InputError(f"{path} is damaged: the record at byte {start} does not match its checksum")
            yield start + 12, data


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _features(data: bytes) -> dict[str, Any]:
    return {entry.key: entry.value for entry in _Example.FromString(data).features.entries}
