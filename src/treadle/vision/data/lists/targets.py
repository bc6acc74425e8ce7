"""Infers the task from a list's label columns, where they leave no doubt, and encodes the labels for that task."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.vision.data import labels, names
from treadle.vision.data.dataset import Dataset, ImageSet, Labels, TaskName
from treadle.vision.data.lists import numbers, separators
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables.table import LABELS, Cell, Table

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")
_CLASS_HEADING = re.compile(r".*(label|class|categor|species).*|.*id")
_NUMBER_LIST = re.compile(r"\d+( +\d+)+")
_WITH_UNIT = re.compile(r"[-+]?[$€£]?\s?\d[\d.,]*\s?[^\d.,]{0,8}")
_FEW_VALUES = 10
"""Up to this many distinct numbers may well be classes."""
_MANY_VALUES = 100
MAX_FLAGS = 10**10
"""The most images times labels in a multi-label set. Each pair takes a byte."""


class Targets(NamedTuple):
    task: TaskName
    names: tuple[str, ...]
    encode: Callable[[Table, Sequence[str]], Labels]
    """Returns the labels of a table of label columns. Its rows' paths show if a label like `NA` is a folder's name."""
    note: str = ""


def prepared(table: Table) -> Table:
    """Return a table of label columns with printed lists parsed, and a column of vectors as several columns."""
    if len(table.columns) > 1:
        return table
    cells = separators.parse_lists(table.columns[0])
    if len(lengths := {len(cell) if isinstance(cell, tuple) else 0 for cell in cells if cell != ""}) == 1:
        width, items = lengths.pop(), {item for cell in cells for item in cell if isinstance(cell, tuple)}
        is_numeric = width > 1 and all(numbers.is_number(item) or item in ("True", "False") for item in items)
        if is_numeric and (numbers.are_flags(items) or numbers.whole_numbers(items) is None):
            return as_columns(replace(table, columns=[cells]))
    return replace(table, columns=[cells])


def as_columns(table: Table) -> Table:
    """Spread one column of lists over the columns 0, 1 and so on."""
    lists = [cell if isinstance(cell, tuple) else (cell,) for cell in table.columns[0]]
    width = max(map(len, lists))
    columns = [[cell[index] if index < len(cell) else "" for cell in lists] for index in range(width)]
    return replace(table, header=tuple(map(str, range(width))) if width > 1 else table.header, columns=columns)


def infer(training: Table, others: Sequence[Table], reading: Reading) -> Targets:
    """Return the targets of the training set's label columns. `others` are those of the held-out sets."""
    if len(training.columns) > 1:
        return _from_columns(training, others, reading)
    cells, heading, task = training.columns[0], training.header[0], reading.task
    distinct = {cell for table in (training, *others) for cell in table.columns[0] if cell}
    if structured := next((x for x in cells if "".join(x[:2]).startswith(('{"', "[{"))), None):
        raise InputError(
            f"{training.where(cells.index(structured))}: {heading} holds boxes or other structures, not labels of "
            "whole images; choose another column with --label-column"
        )
    several = next((cell for cell in cells if isinstance(cell, tuple) and len(cell) > 1), None)
    if several and task == "single-label":
        raise InputError(f"{training.where(cells.index(several))} has several labels; use --task multi-label")
    if task == "regression":
        return _regression(as_columns(training) if several else training)
    if task == "multi-label" and numbers.are_flags(distinct) and not {"0", "1"} <= set(reading.outputs):
        return _flags(training, reading)
    if task is None and several and _may_be_vectors(cells):
        raise InputError(
            f"{training.where(cells.index(several))}: {heading} has {len(several)} whole numbers, like every row; add "
            "--task regression to predict them, or --task multi-label if they number the image's labels"
        )
    if task != "single-label" and any(isinstance(cell, tuple) and len(cell) != 1 for cell in (*distinct, *cells)):
        return _name_lists(training, "", reading)
    texts = {labels.clean("".join(cell)) for cell in distinct}
    if task == "multi-label":
        separator = separators.choose(texts, reading.outputs)
        phrase = None if separator else min((x for x in texts if " " in x and x not in reading.outputs), default=None)
        note = f"{phrase!r} counts as one label; if it is several, put ; between them" if phrase else ""
        return _name_lists(training, separator, reading)._replace(note=note)
    return _classes(training, reading) if task else _from_one_column(training, texts, reading)


def recast(data: Dataset, reading: Reading) -> Dataset:
    """Return a dataset of classes, such as folders, for another task: their names are numbers or sets of labels."""
    if reading.task in (None, data.task):
        return data
    table = Table(Path(), ("value",), [data.class_names], lambda _: f"a class of {data.description}")
    if reading.task == "regression":
        targets = _regression(table)
    else:
        targets = _name_lists(table, separators.choose(data.class_names, reading.outputs), reading)
    rows = targets.encode(table, [f"{name}/" for name in data.class_names])
    sets = {name: replace(images, labels=rows[images.labels]) for name, images in data.sets.items()}
    return replace(data.with_sets(sets), task=targets.task, class_names=targets.names)


def merge_rows(images: ImageSet, keys: Labels) -> ImageSet:
    """Merge the images with equal `keys` into the first of them, which gets all their labels."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    if len(first) == len(images):
        return images
    merged = np.zeros_like(images.labels)
    np.maximum.at(merged, first[inverse], images.labels)
    return replace(images, labels=merged).select(np.sort(first))


def _from_one_column(table: Table, distinct: Collection[str], reading: Reading) -> Targets:
    cells, heading, key = _cleaned(table), table.header[0], table.keys[0]
    counts = Counter(cell for cell in cells if cell and not labels.is_missing(cell))
    mostly_unique = 2 * len(counts) > counts.total()

    def doubt(example: str, problem: str, task: str, purpose: str) -> InputError:
        where = table.where(cells.index(example)) if example in cells else table.source
        return InputError(
            f"{where}: {example!r} {problem}; add --task {task} to {purpose}, or --task single-label to make each "
            "value a class"
        )

    if len(counts) == counts.total() > _MANY_VALUES and numbers.whole_numbers(counts) is not None:
        raise doubt(cells[0], "looks like a row's number, since no two rows share one", "regression", "predict it")
    numeric = {cell: count for cell, count in counts.items() if numbers.is_number(cell)}
    evidence = separators.find(distinct, plural=key == "tags")
    if numeric and len(numeric) >= 0.9 * len(counts) and not (evidence and len(numeric) < len(counts)):
        is_whole = numbers.whole_numbers(numeric) is not None
        is_continuous = len(numeric) > _MANY_VALUES or (mostly_unique and len(numeric) > _FEW_VALUES)
        if not is_whole and is_continuous and not (evidence and evidence.certain):
            return _regression(table)._replace(note=f"{heading} holds fractional numbers, so the task is regression")
        if not is_whole or _may_be_amounts(numeric, key if table.has_header else "label"):
            example = next(cell for cell in numeric if is_whole or numbers.whole_numbers([cell]) is None)
            purpose = "predict the number" + ", --task multi-label if it lists classes" * bool(evidence)
            raise doubt(example, "may be an amount or a class", "regression", purpose)
        is_graded = key not in LABELS and table.has_header and len(numeric) > 2 and not _CLASS_HEADING.fullmatch(key)
        note = f"each value of {heading} is a class; --task regression would predict it as a number"
        return _classes(table, reading)._replace(note=note * is_graded)
    if evidence and evidence.certain:
        note = f"the task is multi-label, since {heading} has cells such as {evidence.example!r}"
        return _name_lists(table, evidence.separator, reading)._replace(note=note)
    if evidence:
        raise doubt(evidence.example, "may be several labels or one", "multi-label", "split it")
    lists = [cell for cell in counts if _NUMBER_LIST.fullmatch(cell)]
    if lists and counts.keys() <= {*lists, *numeric}:
        raise doubt(lists[0], "may be several labels or one", "multi-label", "split it")
    amounts = [cell for cell in counts if _WITH_UNIT.fullmatch(cell)]
    if len(amounts) > max(_FEW_VALUES, 0.9 * len(counts)) and len({re.sub(r"[-+\d.,\s]", "", x) for x in amounts}) == 1:
        raise doubt(amounts[0], "may be an amount or a class", "regression", "predict it, once its unit is removed")
    if mostly_unique and len(counts) > _FEW_VALUES and key not in LABELS and table.has_header:
        raise InputError(
            f"{table.source}: most images have a {heading} of their own, so it does not look like a class; "
            "choose another column with --label-column, or add --task single-label"
        )
    return _classes(table, reading)


def _may_be_vectors(cells: Sequence[Cell]) -> bool:
    """Whether all cells are equally long lists of whole numbers, such as coordinates."""
    if not all(isinstance(cell, tuple) and len(cell) == len(cells[0]) for cell in cells):
        return False
    return numbers.whole_numbers({item for cell in cells for item in cell}) is not None


def _may_be_amounts(counts: Mapping[str, int], heading: str) -> bool:
    """Whether whole numbers could be ages or counts. Class numbers are few, or consecutive, or each has many images."""
    values, rare = numbers.whole_numbers(counts) or [], sum(count == 1 for count in counts.values())
    is_numbering = min(values) in (0, 1) and max(values) - min(values) < len(values)
    if len(values) <= _FEW_VALUES:
        return not is_numbering and len(values) > 4 and 2 * rare > len(values)
    if heading == "target":
        return not is_numbering
    return not _CLASS_HEADING.fullmatch(heading) or (not is_numbering and 10 * rare > len(values))


def _from_columns(table: Table, others: Sequence[Table], reading: Reading) -> Targets:
    if reading.task == "regression":
        return _regression(table)
    if reading.task is None:
        numeric = [{cell for cell in set(table.text(i)) if numbers.is_number(cell)} for i in range(len(table.columns))]
        if all(len(cells) > _FEW_VALUES for cells in numeric):
            return _regression(table)._replace(note="the label columns hold many numbers, so the task is regression")
    targets = _flags(table, reading)
    counts = targets.encode(table, ()).sum(1)
    if reading.task == "multi-label" or (reading.task is None and ((counts != 1).any() or any(map(_has_two, others)))):
        return targets
    class_names = names.sort_classes(targets.names)
    indices = np.array([class_names.index(name) for name in targets.names])

    def encode(table: Table, paths: Sequence[str]) -> Labels:
        flags = targets.encode(table, paths)
        if len(wrong := np.flatnonzero(flags.sum(1) != 1)):
            count = flags[wrong[0]].sum()
            raise InputError(f"{table.where(int(wrong[0]))} has {count} labels, not one; use --task multi-label")
        return indices[flags.argmax(1)]

    note = "each image has exactly one of the labels, so the task is single-label; --task multi-label allows several"
    return Targets("single-label", class_names, encode, note * (reading.task is None))


def _has_two(table: Table) -> bool:
    return any(
        sum(numbers.FLAGS.get(str(x).lower(), False) for x in row) > 1 for row in zip(*table.columns, strict=True)
    )


def _flags(training: Table, reading: Reading) -> Targets:
    headings = [labels.clean(heading) for heading in training.header]
    order = tuple(headings) if len(reading.label_columns) == len(headings) else names.sort_classes(headings)
    if len(set(headings)) < len(headings):
        raise InputError(
            f"{training.source} has two columns named {Counter(headings).most_common(1)[0][0]}; rename one"
        )
    # An empty cell, or else -1, means 0 only in a list that never writes 0. Beside zeros they mean "not known".
    written = {cell for column in training.columns for cell in set(column) if cell}
    has_zeros = not all(numbers.FLAGS.get(str(cell).lower(), True) for cell in written)
    zero = None if has_zeros else "-1" if "-1" in written else ""

    def encode(table: Table, paths: Sequence[str]) -> Labels:
        parse = partial(numbers.parse_flags, where=table.where, zero=zero)
        parsed = {heading: parse(table.text(index), heading) for index, heading in enumerate(headings)}
        return np.stack([parsed[name] for name in order], 1)

    return Targets("multi-label", order, encode)


def _regression(training: Table) -> Targets:
    headings = training.header if training.has_header or len(training.header) > 1 else ("value",)
    marks = [
        numbers.decimal_mark(training.text(index), heading, training.where, training.separator)
        for index, heading in enumerate(headings)
    ]

    def encode(table: Table, paths: Sequence[str]) -> Labels:
        table = as_columns(table) if len(table.columns) < len(headings) else table
        if len(table.columns) != len(headings):
            raise InputError(f"{table.source} has {len(table.columns)} numbers in a row, not {len(headings)}")
        parsed = (numbers.parse_numbers(table.text(i), x, table.where, marks[i]) for i, x in enumerate(headings))
        return np.stack(list(parsed), 1)

    return Targets("regression", tuple(headings), encode)


def _classes(training: Table, reading: Reading) -> Targets:
    cells = _cleaned(training)
    counts = Counter(filter(None, cells))
    class_names, markers = names.sort_classes(counts), set() if reading.legacy else labels.missing_markers(counts)

    def encode(table: Table, paths: Sequence[str]) -> Labels:
        own = cells if table is training else _cleaned(table)
        first_rows = _first_rows(own)
        if "" in first_rows:
            raise InputError(f"{table.where(first_rows[''])}: the label is missing")
        _check_names(table, paths, enumerate(own), first_rows, markers)
        if table is training:
            _refuse_near_duplicates(table, first_rows)
        class_index = names.ClassIndex(class_names)
        indices = {name: class_index(name, table.where(row)) for name, row in first_rows.items()}
        return np.array([indices[name] for name in own], np.int64)

    return Targets("single-label", class_names, encode)


def _name_lists(training: Table, separator: str, reading: Reading) -> Targets:
    def split(table: Table, known: Collection[str]) -> list[tuple[str, ...]]:
        cells: list[Cell] = [labels.clean(x) if isinstance(x, str) else x for x in table.columns[0]]
        parts = separators.split_all(set(cells), separator, known)
        cleaned = {cell: tuple(map(labels.clean, own)) for cell, own in parts.items()}
        return [cleaned[cell] for cell in cells]

    lists = split(training, reading.outputs)
    counts = Counter(name for own in lists for name in own)
    label_names, markers = names.sort_classes(counts), labels.missing_markers(counts)
    if not label_names:
        raise InputError(f"{training.source} has no labels in {training.header[0]}; set --label-column")
    if len(label_names) * len(lists) > MAX_FLAGS:
        raise InputError(
            f"{training.source} has {len(label_names):,} labels for {len(lists):,} images, and their product may be at "
            f"most {MAX_FLAGS:,}; drop the rarest labels, or choose another --label-column"
        )

    def encode(table: Table, paths: Sequence[str]) -> Labels:
        own = lists if table is training else split(table, {*label_names, *reading.outputs})
        pairs = [(row, name) for row, each in enumerate(own) for name in each]
        first_rows = {name: pairs[index][0] for name, index in _first_rows([name for _, name in pairs]).items()}
        _check_names(table, paths, pairs, first_rows, markers)
        if table is training:
            _refuse_near_duplicates(table, first_rows)
        class_index, flags = names.ClassIndex(label_names), np.zeros((len(own), len(label_names)), np.uint8)
        indices = {name: class_index(name, table.where(row)) for name, row in first_rows.items()}
        flags[[row for row, _ in pairs], [indices[name] for _, name in pairs]] = 1
        return flags

    return Targets("multi-label", label_names, encode)


def _cleaned(table: Table) -> list[str]:
    cells = table.text(0)
    clean = {cell: labels.clean(cell) for cell in set(cells)}
    return [clean[cell] for cell in cells]


def _first_rows(cells: Sequence[str]) -> dict[str, int]:
    first: dict[str, int] = {}
    for row, cell in enumerate(cells):
        first.setdefault(cell, row)
    return first


def _check_names(
    table: Table,
    paths: Sequence[str],
    pairs: Iterable[tuple[int, str]],
    first_rows: Mapping[str, int],
    markers: set[str],
) -> None:
    """Refuse spreadsheet errors and missing values. `NA` is a class only if quoted or in a folder NA/."""
    for name, row in first_rows.items():
        if _SPREADSHEET_ERROR.fullmatch(name):
            raise InputError(f"{table.where(row)}: the label {name!r} is a spreadsheet error; correct it")
        if "\n" in name or "\r" in name:
            raise InputError(f"{table.where(row)}: a cell runs on to the next line; is a quote left open?")
    suspect = {row: name for row, name in pairs if name in markers and name not in re.split(r"[/\\]", paths[row])[:-1]}
    if unquoted := suspect.keys() - table.quoted(suspect.items()):
        label = suspect[min(unquoted)]
        raise InputError(
            f"{table.where(min(unquoted))}: the label {label} stands for a missing value; "
            f'label the image or remove the row, or write "{label}" in quotes if it is a class'
        )


def _refuse_near_duplicates(table: Table, first_rows: Mapping[str, int]) -> None:
    if pair := labels.near_duplicates(sorted(first_rows)):
        where = table.where(max(first_rows[name] for name in pair))
        raise InputError(f"{where}: {pair[0]!r} and {pair[1]!r} may be one class; spell them alike, or rename one")
