"""The table of readers: which function parses a list with each extension."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from treadle.vision.data import names
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables import delimited, json_rows, label_studio, parquet
from treadle.vision.data.tables.table import Table


class _Parse(Protocol):
    def __call__(self, sources: Sequence[Path], reading: Reading, limit: int | None, *, strict: bool) -> Table: ...


class Reader(NamedTuple):
    suffixes: tuple[str, ...]
    parse: _Parse
    sharded: bool = False
    """Whether a set may consist of several files."""


CSV = Reader((".csv", ".tsv"), delimited.read)
READERS = (
    CSV,
    Reader((".jsonl", ".ndjson"), json_rows.read_lines),
    Reader((".parquet",), parquet.read, sharded=True),
    Reader((".json",), json_rows.read_document),
    Reader((".txt", ".list"), delimited.read),
)
"""If a folder has lists of several kinds, the earlier kind is used."""
_TEXT_LIST_WORDS = {*names.SETS, "trainval", "label", "labels", "list", "annotations", "metadata"}


def for_name(name: str) -> Reader | None:
    return next((reader for reader in READERS if name.lower().endswith(reader.suffixes)), None)


def may_be_list(source: Path) -> bool:
    """Whether a file in a dataset's folder is worth parsing. Most .txt and .json files are something else."""
    if source.suffix.lower() == ".txt":
        return not _TEXT_LIST_WORDS.isdisjoint(names.words(source.stem))
    return source.suffix.lower() != ".json" or json_rows.may_have_rows(source)


def read(sources: Sequence[Path], reading: Reading, limit: int | None = None, *, strict: bool = True) -> Table:
    """Parse up to `limit` rows of one list, or of the shards of one. `strict=False` passes over what it cannot read."""
    table = (for_name(sources[0].name) or CSV).parse(sources, reading, limit, strict=strict)
    return label_studio.one_row_per_image(table) if label_studio.is_export(table) else table
