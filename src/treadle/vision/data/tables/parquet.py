"""Parses parquet files, such as those of a Hugging Face dataset, whose rows may hold the images themselves.

Parquet is compressed in large pages, so the images are copied once into one file in the cache, for random access.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.vision.data import archives
from treadle.vision.data.dataset import Box, ShardItem
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables.table import Cell, Table, to_cell

_ROWS_PER_BATCH = 64
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class _Embedded(ShardItem):
    name: str
    source: str

    def read(self) -> tuple[bytes, Sequence[Box]]:
        return self.raw_bytes(), ()

    def __str__(self) -> str:
        return f"{self.name} in {self.source}"


def read(sources: Sequence[Path], reading: Reading, limit: int | None, *, strict: bool) -> Table:
    """Read the shards of one set as one table."""
    sources = sources if limit is None else sources[:1]
    columns: dict[str, list[Cell]] = {}
    starts, image_columns = [0], []
    for source in sources:
        with _opened(source) as file:
            schema, count = file.schema_arrow, min(file.metadata.num_rows, limit or file.metadata.num_rows)
            if columns and set(schema.names) != columns.keys():
                raise InputError(f"{source} and {sources[0].name} have different columns; pass one of them")
            image_columns, features = [field.name for field in schema if _holds_images(field.type)], _features(schema)
            for name in schema.names:
                values = [None] * count if name in image_columns else list(_values(file, name, limit))
                columns.setdefault(name, []).extend(map(to_cell, named_classes(values, features.get(name))))
        starts.append(starts[-1] + count)

    def where(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return f"{sources[index]}, row {row - starts[index] + 1}"

    images = {list(columns).index(name): cache(partial(_images, sources, name, limit)) for name in image_columns}
    return Table(sources[0], tuple(columns), list(columns.values()), where, images=images)


def named_classes(values: list[Any], feature: Any) -> list[Any]:
    """Replace the numbers of a Hugging Face `ClassLabel`, or of lists of them, by their names. -1 means no label."""
    inner = feature[0] if isinstance(feature, list) and feature else feature
    inner = inner.get("feature", inner) if isinstance(inner, Mapping) else None
    if not (isinstance(inner, Mapping) and inner.get("_type") == "ClassLabel" and inner.get("names")):
        return values
    by_number = {-1: None, **dict(enumerate(inner["names"]))}
    return [[by_number.get(n, n) for n in x] if isinstance(x, list) else by_number.get(x, x) for x in values]


def _features(schema: Any) -> Mapping[str, Any]:
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def _holds_images(kind: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _values(file: Any, column: str, limit: int | None) -> Iterator[Any]:
    count, size = 0, _ROWS_PER_BATCH if limit or _holds_images(file.schema_arrow.field(column).type) else 1 << 16
    for batch in file.iter_batches(size, columns=[column], use_threads=False):
        yield from batch.column(column).to_pylist()[: limit and limit - count]
        if limit and (count := count + len(batch)) >= limit:
            return


def _images(sources: Sequence[Path], column: str, limit: int | None) -> list[str | ShardItem]:
    items: list[str | ShardItem] = []
    for source in sources:
        folder = archives.cached(source, partial(_copy_images, source, column, limit), f"{column} {limit}")
        offset, shard, origin = 0, str(folder / "images"), str(source)
        for size, name in json.loads((folder / "index.json").read_bytes()):
            items.append(name if size is None else _Embedded(shard, offset, size, name, origin))
            offset += size or 0
    return items


def _copy_images(source: Path, column: str, limit: int | None, folder: Path) -> None:
    """Write the images end to end, and an index of their sizes and names. A row that has only a path has no size."""
    index, budget = [], archives.Budget(source, folder)
    with _opened(source) as file, (folder / "images").open("wb") as images:
        for row, value in enumerate(_values(file, column, limit), 1):
            content, path = (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, None)
            budget.spend(len(content or b""))
            size = None if content is None and path else images.write(content or b"")
            index.append((size, path or f"row {row}"))
    (folder / "index.json").write_text(json.dumps(index), encoding="utf-8")


@contextmanager
def _opened(source: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with source.open("rb") as stream:
        if stream.read(24).startswith(b"version https://git-lfs"):
            raise InputError(f"{source} is only a pointer to a Git LFS file; fetch it with `git lfs pull`")
        try:
            yield pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # The cache's disk may be full. pyarrow's own errors have no number.
                raise
            raise InputError(f"{source} is damaged, cut short or not parquet: {' '.join(str(error).split())}") from None
