"""Parses JSON Lines, a JSON array of objects, and a JSON object from file names to labels."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.vision.data import names
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables import label_studio
from treadle.vision.data.tables.table import Table, from_records

_START = re.compile(r'\s*(\[\s*\{|\{\s*"([^"]*)")')


def may_have_rows(source: Path) -> bool:
    """Whether a .json file starts as a list of images does. Other JSON files, such as COCO's, may be huge."""
    with source.open(encoding="utf-8-sig", errors="replace") as file:
        match = _START.match(file.read(4096))
    return bool(match and (match[2] is None or names.is_image(match[2])))


def read_lines(sources: Sequence[Path], reading: Reading, limit: int | None, *, strict: bool) -> Table:
    source, lines = sources[0], list[int]()

    def records() -> Iterator[dict[str, Any]]:
        for number, line in enumerate(_text_lines(source, strict=strict), 1):
            try:
                record = _parse(line, source, number) if line.strip() else {}
                if not isinstance(record, dict):
                    raise InputError(f"{source}, line {number}: each line must be one object, in braces")
            except InputError:
                if strict:
                    raise
            else:
                if record:
                    lines.append(number)
                    yield record

    return from_records(source, itertools.islice(records(), limit), lambda row: f"{source}, line {lines[row]}")


def read_document(sources: Sequence[Path], reading: Reading, limit: int | None, *, strict: bool) -> Table:
    source, text = sources[0], "".join(_text_lines(sources[0], strict=strict))
    if re.match(r"\s*\{.*\}\s*?\n\s*\{", text):  # pandas writes JSON Lines under any name.
        return read_lines(sources, reading, limit, strict=strict)
    content = _parse(text, source, 1)
    if isinstance(content, dict) and any(map(names.is_image, content)):
        content = [{"path": path} | (x if isinstance(x, dict) else {"label": x}) for path, x in content.items()]
    if not (isinstance(content, list) and all(isinstance(record, dict) for record in content)):
        raise InputError(f"{source} is not a list of images: that is an array of objects, or labels by file name")
    records = label_studio.flatten(content[:limit], source) if label_studio.is_full_export(content) else None
    numbered = records or list(enumerate(content[:limit]))
    return from_records(source, (x for _, x in numbered), lambda row: f"{source}, item {numbered[row][0] + 1}")


def _parse(text: str, source: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(f"{source}, line {line} is not valid JSON: {getattr(error, 'msg', error)}") from None


def _text_lines(source: Path, *, strict: bool) -> Iterator[str]:
    try:
        with source.open(encoding="utf-8-sig", errors="strict" if strict else "replace") as file:
            yield from file
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text; save it as UTF-8") from None
