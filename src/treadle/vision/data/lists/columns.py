"""Chooses a table's columns: the images, the labels and the groups."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from treadle.errors import InputError, did_you_mean
from treadle.vision.data import names
from treadle.vision.data.dataset import SETS
from treadle.vision.data.lists import numbers, split_columns
from treadle.vision.data.reading import NO_COLUMN, Reading
from treadle.vision.data.tables.table import LABELS, PATHS, Cell, Table

ROBOFLOW_LIST = "_classes.csv"
_GROUPS = ("group", "groupid", "patient", "patientid")
"""The headings that give groups without a flag."""
_MAYBE_GROUP = re.compile(r"(lesion|subject|study|case|video|plant|slide|sequence|seq|session|participant)id|video")
_ID = re.compile(
    r"(image|img|photo|picture|file)?(id|ids|idcode|name|names|fname|url|key|uuid)|(image|file)(s|index|file)"
)
_NOT_A_LABEL = re.compile(r"|unnamed\d*|index|idx|no|nr|row|id|(image)?(width|height)|k?fold|notes?|comments?|remarks?")
_SAMPLE = 50
_MAX_NAMED = 12


class Columns(NamedTuple):
    path: int
    labels: tuple[int, ...]
    group: int | None = None


def choose(table: Table, reading: Reading) -> Columns:
    path = path_column(table, reading)
    if not (labels := named_labels(table, reading)):
        labels = known_label(table, path) or _remaining_labels(table, reading, path)
        # Names show whether a column has a model's labels. Numbers do not, and an absent 0/1 column is not all 0.
        has_numbers = reading.task == "regression" or (reading.task == "multi-label" and len(labels) > 1)
        absent = [name for name in reading.outputs if table.find(name) is None] if has_numbers else []
        if absent and table.has_header and table.source.name.lower() != ROBOFLOW_LIST:
            raise InputError(
                f"{table.source} has no column {absent[0]!r}, which the model predicts; set --label-column"
            )
    if path in labels:
        raise InputError(f"{table.source}: {table.header[path]} cannot hold both images and labels; set --path-column")
    return Columns(path, labels, group_column(table, reading, (path, *labels)))


def path_column(table: Table, reading: Reading) -> int:
    """Return the column that the user names, or else one with images or their file names, or else one with ids."""
    if reading.path_column and (named := _named(table, reading.path_column, "path-column", reading)) is not None:
        return named
    free = set(range(len(table.header))).difference(map(table.find, reading.label_columns))
    with_images = sorted(table.images) or [column for column in sorted(free) if names_images(table, column)]
    if (known := table.first_of(PATHS, with_images)) is not None:
        return known
    if len(with_images) > 1:
        raise InputError(f"{table.source} has images in {headings(table, with_images)}; choose with --path-column")
    if with_images:
        return with_images[0]
    ids = [key for key in table.keys if _ID.fullmatch(key)]
    if (known := table.first_of([*PATHS[:-1], *sorted(ids, key=lambda key: key == "id")], free)) is not None:
        return known
    filled = [column for column in sorted(free) if any(table.columns[column][:_SAMPLE])]
    if filled and not table.has_header:
        return filled[0]
    if not len(table):
        raise InputError(f"{table.source} lists no images")
    raise InputError(f"{table.source} has the columns {headings(table)}; name that of the images with --path-column")


def names_images(table: Table, column: int) -> bool:
    cells = [cell for cell in table.columns[column][:_SAMPLE] if cell and isinstance(cell, str)]
    return 2 * sum(names.is_image(cell.partition("?")[0]) or names.is_image(cell) for cell in cells) >= len(cells) > 0


def named_labels(table: Table, reading: Reading) -> tuple[int, ...]:
    """Return the columns of `--label-column`, or those that are named after a model's outputs."""
    wanted = reading.label_columns
    if len(wanted) > 1 and (whole := table.find(", ".join(wanted))) is not None:
        return (whole,)  # The comma is a part of the heading.
    found = [column for name in wanted if (column := _named(table, name, "label-column", reading)) is not None]
    if len(set(found)) < len(found):
        raise InputError("--label-column names a column twice")
    if len(found) == len(wanted) > 0:
        return tuple(found)
    is_named = table.has_header and (reading.task == "regression" or table.first_of(LABELS) is None)
    if is_named and len(reading.outputs) <= len(table.header):
        found = [column for column in map(table.find, reading.outputs) if column is not None]
        return tuple(found) if len(found) == len(reading.outputs) else ()
    return ()


def known_label(table: Table, path: int) -> tuple[int, ...]:
    """Return the column with a heading such as `label`, or the other one of two columns that have no header."""
    if not table.has_header:
        others = [i for i, cells in enumerate(table.columns) if i != path and any(cells)]
        return tuple(others) if len(others) == 1 else ()
    if table.source.name.lower() == ROBOFLOW_LIST:  # Roboflow's columns are classes, whatever their names.
        return ()
    column = table.first_of(LABELS, set(range(len(table.header))) - {path})
    return () if column is None else (column,)


def group_column(table: Table, reading: Reading, taken: Sequence[int]) -> int | None:
    if (reading.group_column or "").lower() == NO_COLUMN or reading.legacy:
        return None
    if reading.group_column and (named := _named(table, reading.group_column, "group-column", reading)) is not None:
        return named
    if reading.group_pattern and "group-pattern" not in reading.optional:
        return None
    return table.first_of(_GROUPS, [column for column in _group_columns(table) if column not in taken])


def _group_columns(table: Table) -> list[int]:
    """Return the columns that are headed like groups. One of 0 and 1 is an attribute, as in "a group of people".

    One whose cells are train and test gives the sets.
    """
    headed = (i for i, key in enumerate(table.keys) if key in _GROUPS and not numbers.are_flags(table.columns[i]))
    return [i for i in headed if not _names_sets(table, i)]


def _names_sets(table: Table, column: int) -> bool:
    is_few = len(set(table.columns[column]) - {""}) <= len(SETS)  # train_01, train_02 and so on are groups.
    return is_few and split_columns.assigns_sets(table.header[column], table.text(column))


def group_hint(table: Table, chosen: Columns) -> str | None:
    """Return a note if a column looks as if it had groups, but is not used."""
    for column, key in enumerate(table.keys):
        is_free = chosen.group is None and column not in (chosen.path, *chosen.labels)
        may_group = _MAYBE_GROUP.fullmatch(key) or (key in _GROUPS and not _names_sets(table, column))
        if is_free and may_group and 1 < len(set(table.columns[column])) < len(table):
            flag = f"--group-column {shlex.quote(table.header[column])}"
            return f"if images of one {table.header[column]} look alike, add {flag}, or the score will be too high"
    return None


def headings(table: Table, columns: Sequence[int] | None = None) -> str:
    texts = [text[:40] for text in (table.header if columns is None else [table.header[i] for i in columns]) if text]
    return ", ".join(texts[:_MAX_NAMED]) + f" and {len(texts) - _MAX_NAMED:,} more" * (len(texts) > _MAX_NAMED)


def _is_mostly_flags(cells: Sequence[Cell]) -> bool:
    """Whether a column is 0/1 but for a stray cell, which is then reported instead of the column being passed over."""
    strays = sum(count for cell, count in Counter(cells).items() if not numbers.are_flags([cell]))
    return numbers.are_flags(cells) or strays <= min(len(cells) / 10, max(len(cells) / 1000, 1))


def _named(table: Table, heading: str, flag: str, reading: Reading) -> int | None:
    if (column := table.find(heading)) is None and flag not in reading.optional:
        has = f"its columns are {headings(table)}" if table.has_header else "it has no header, so use a number"
        advice = did_you_mean(heading, table.header) or f"; {has}"
        raise InputError(f"{table.source} has no column {heading!r} for --{flag}{advice}")
    return column


def _remaining_labels(table: Table, reading: Reading, path: int) -> tuple[int, ...]:
    """Without a heading to go by, return the only column that could be a label, or all of them if each is 0 or 1."""
    others = [column for column in range(len(table.header)) if column != path and column not in table.images]
    if table.source.name.lower() == ROBOFLOW_LIST and others:
        return tuple(others)
    grouping, keys = {group_column(table, reading, [path]), *_group_columns(table)}, table.keys
    others = [
        column
        for column in others
        if column not in grouping
        and any(table.columns[column])
        and not (_NOT_A_LABEL.fullmatch(keys[column]) or _MAYBE_GROUP.fullmatch(keys[column]))
        and not (names_images(table, column) or split_columns.assigns_sets(table.header[column], table.text(column)))
    ]
    flags = [column for column in others if _is_mostly_flags(table.columns[column])]
    if len(others) == 1 or (others and others == flags):
        return tuple(others)
    if not others:
        raise InputError(
            f"{table.source} has no column of labels, only {headings(table)}; add one, or set --label-column"
        )
    example = ",".join(table.header[column] for column in (flags[:_MAX_NAMED] if len(flags) > 1 else others[:1]))
    raise InputError(
        f"{table.source} may have its labels in {headings(table, others)}; "
        f"choose with --label-column, as in --label-column {shlex.quote(example)}"
    )
