"""Reads a dataset from CSV lists of images and labels, and decides which files and rows form each set."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.errors import InputError
from treadle.vision.data import labels, listing, names
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import Dataset, ImageSet, UnlabelledTestSet
from treadle.vision.data.formats import folders
from treadle.vision.data.lists import csv_table, predictions, split_columns
from treadle.vision.data.lists.csv_table import Table
from treadle.vision.data.loading import decode
from treadle.vision.data.reading import Reading

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")

_Rows = Sequence[int]


def recognises(path: Path) -> bool:
    """Whether `path` is a CSV list, or a folder whose lists define the dataset."""
    if not path.is_dir():
        return path.suffix.lower() in (*csv_table.SUFFIXES, ".txt")
    if not (lists := _find_lists(path)[0]):
        return False
    # A list of test labels does not replace the class folders in train/.
    only_held_out = all(set(names.words(source.stem)).intersection(names.VALIDATION + names.TEST) for source in lists)
    if only_held_out and len(classes := folders.class_folders(path)) > 1 and classes[0].parent != path:
        return False
    # A CSV file beside class folders may be unrelated, so there its name must say train or labels.
    return (has_training_list(path) or len(listing.subfolders(path)) < 2) and any(map(csv_table.detect_layout, lists))


def has_training_list(folder: Path) -> bool:
    return any({*names.TRAINING, "labels"}.intersection(names.words(path.stem)) for path in _find_lists(folder)[0])


def prediction_files(folder: Path) -> list[Path]:
    """Return the CSV files that hold a model's predictions. Names like `train.csv` or `labels.csv` are exempt."""
    lists = listing.files_in(folder, _is_list)
    return [path for path in lists if not _has_dataset_name(path) and predictions.is_prediction_file(path)]


def load(path: Path, reading: Reading | None = None, *, legacy_rules: bool = False) -> Dataset:
    """Read one list, or the lists in a folder. For `legacy_rules`, see `sources.find`."""
    (source, *others), validation_lists, test_lists = _find_lists(path) if path.is_dir() else ([path], [], [])
    if others:
        raise InputError(f"{path} holds both {source.name} and {others[0].name}; pass one of them as the dataset")
    table = csv_table.read(source, reading=reading)
    columns = table.split_candidates
    if legacy_rules:
        columns = [column for column in columns if names.heading_key(column[0]) in split_columns.LEGACY_HEADINGS]
    row_sets = split_columns.row_sets(columns, table.where) or [""] * len(table.paths)
    training, validation, test = names.partition(row_sets, ("", *names.TRAINING))
    if not training:
        raise InputError(f"{source} lists no images")
    counts = Counter(table.labels[row] for row in training if table.labels[row])
    class_names, missing_markers = names.sort_classes(counts), () if legacy_rules else labels.missing_markers(counts)

    reading = reading or Reading()
    task = reading.task or ("multi-label" if len(reading.label_columns) > 1 else "single-label")
    if task != "single-label":
        class_names = reading.label_columns or (table.layout.header[table.layout.label_column],)

    def location(rows: _Rows) -> str:
        if len(rows) == len(row_sets):
            return source.name
        words = (f"marked {word}" if word else "in no set" for word in dict.fromkeys(row_sets[row] for row in rows))
        return f"the rows of {source.name} {' or '.join(words)}"

    def to_images(table: Table, rows: _Rows | None = None) -> ImageSet:
        rows = range(len(table.paths)) if rows is None else rows
        _check_rows(table, rows, missing_markers)
        if task != "single-label":
            cells = [csv_table.read(table.source, reading=replace(reading, label_columns=(x,))) for x in class_names]
            values = np.array([[float(column.labels[row]) for column in cells] for row in rows])
            items = np.array(table.image_paths(rows), object)
            return ImageSet(items, values if task == "regression" else values.astype(np.uint8))
        class_index, indices = names.ClassIndex(class_names), dict[str, int]()
        for row in rows:
            if (label := table.labels[row]) not in indices:
                indices[label] = class_index(label, table.where(row))
        return ImageSet.from_items(table.image_paths(rows), [indices[table.labels[row]] for row in rows])

    places = {"train": location(training)}
    data = Dataset(f"the list {source}", class_names, to_images(table, training), None, places=places, task=task)
    if pair := labels.near_duplicates(class_names):
        where = table.where(max(next(row for row in training if table.labels[row] == name) for name in pair))
        raise InputError(f"{where}: {pair[0]!r} and {pair[1]!r} may be one class; spell them alike, or rename one")
    if unused := len(row_sets) - len(training) - len(validation) - len(test):
        reason = "they are in a second validation or test set"
        data = data.with_note(f"not using {unused:,} rows of {source.name}: {reason}")
    if repeated := [file for file, count in Counter(map(os.path.normpath, data.training.items)).items() if count > 1]:
        data = data.with_note(f"some images are listed more than once ({len(repeated):,}), such as {repeated[0]}")
    if validation:
        data = data.with_validation(location(validation), to_images(table, validation))
    elif validation_lists and (listed := _read_validation(validation_lists[0])).paths:
        data = data.with_validation(listed.source.name, to_images(listed))
    if test:
        return data.with_test(location(test), lambda: to_images(table, test))
    if test_lists:
        return data.with_test(test_lists[0].name, lambda: to_images(_read_test(test_lists[0])))
    return data


def peek_shape(path: Path) -> Shape | None:
    table = csv_table.read(_find_lists(path)[0][0] if path.is_dir() else path, decode.PEEK_IMAGES)
    return decode.peek_shape(table.image_paths(range(len(table.paths))))


def _find_lists(folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    outputs = prediction_files(folder)
    lists = [path for path in listing.files_in(folder, _is_list) if path not in outputs]
    training, validation, test = names.partition_files(lists, folder)
    return [path for path in training if "labels" in names.words(path.stem)] or training, validation, test


def _is_list(name: str) -> bool:
    return name.lower().endswith(csv_table.SUFFIXES)


def _has_dataset_name(source: Path) -> bool:
    words = names.words(source.stem)
    return bool(words) and {*names.SETS, "labels", "set", "data"}.issuperset(words)


def _read_validation(source: Path) -> Table:
    if predictions.has_probabilities(source):
        raise InputError(
            f"{source} holds a model's predictions; move it away or, if its labels are right, remove its probabilities"
        )
    return csv_table.read(source)


def _read_test(source: Path) -> Table:
    if predictions.has_probabilities(source):
        raise UnlabelledTestSet("it holds a model's predictions; if its labels are right, remove its probabilities")
    # A competition's test.csv has no labels.
    if not csv_table.detect_layout(source) or not any((table := csv_table.read(source)).labels):
        raise UnlabelledTestSet("it has no labels")
    return table


def _check_rows(table: Table, rows: _Rows, missing_markers: Collection[str]) -> None:
    """Refuse empty cells, spreadsheet errors and missing values. `NA` is a class only if quoted or in a folder NA/."""
    errors = set(filter(_SPREADSHEET_ERROR.fullmatch, set(table.labels)))
    suspect = []
    for row in rows:
        path, label = table.paths[row], table.labels[row]
        if not (path and label):
            raise InputError(f"{table.where(row)}: the {'label' if path else 'path'} is missing")
        if label in errors:
            raise InputError(f"{table.where(row)}: the label {label!r} is a spreadsheet error; correct it")
        if label in missing_markers and label not in re.split(r"[/\\]", path)[:-1]:
            suspect.append(row)
    if unquoted := set(suspect) - table.quoted_rows(suspect):
        label = table.labels[min(unquoted)]
        raise InputError(
            f"{table.where(min(unquoted))}: the label {label} stands for a missing value; "
            f'label the image or remove the row, or write "{label}" in quotes if it is a class'
        )
