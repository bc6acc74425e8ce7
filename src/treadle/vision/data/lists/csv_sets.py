"""CSV lists of images and their labels: which of a folder's lists and rows are in which set."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from treadle.errors import InputError
from treadle.vision.data import labels, listing, names
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import Dataset, Images
from treadle.vision.data.formats import folders, sets
from treadle.vision.data.lists import csv_table, predictions, split_columns
from treadle.vision.data.lists.csv_table import Table
from treadle.vision.data.loading import decode

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")

_Rows = Sequence[int]


def recognises(path: Path) -> bool:
    """A list in a folder may be something else, so its name or the lack of classes decides."""
    if not path.is_dir():
        return path.suffix.lower() in (*csv_table.SUFFIXES, ".txt")
    if not (found := _find(path)[0]):
        return False
    # The answers for the test images do not stand in for the classes in train/.
    held = all(set(names.words(source.stem)).intersection(names.VALIDATION + names.TEST) for source in found)
    if held and len(classes := folders.class_folders(path)) > 1 and classes[0].parent != path:
        return False
    return (is_named_in(path) or len(listing.subfolders(path)) < 2) and any(map(csv_table.layout_of, found))


def is_named_in(folder: Path) -> bool:
    return any({*names.TRAINING, "labels"}.intersection(names.words(path.stem)) for path in _find(folder)[0])


def predictions_in(folder: Path) -> list[Path]:
    """Return the lists that are passed over as a model's. One named just as a set or `labels` is not among them."""
    lists = listing.files_in(folder, _is_list)
    return [path for path in lists if not _is_named_plainly(path) and predictions.is_output(path)]


def load(path: Path, *, checks: bool = True) -> Dataset:
    (source, *rivals), validation_lists, test_lists = _find(path) if path.is_dir() else ([path], [], [])
    if rivals:
        raise InputError(f"{path} holds both {source.name} and {rivals[0].name}; give the one to use")
    table, notes = csv_table.read(source), []
    columns = [each for each in table.others if checks or names.heading(each[0]) in split_columns.PLAIN]
    marks = split_columns.marks(columns, table.where) or [""] * len(table.paths)
    training, validation, test = _divided(marks)
    if not training:
        raise InputError(f"{source} lists no images")
    if unused := len(marks) - len(training) - len(validation) - len(test):
        notes.append(f"{unused:,} rows of {source.name} are in a further set, which is not used")

    def place(rows: _Rows) -> str:
        if len(rows) == len(marks):
            return source.name
        words = (f"marked {mark}" if mark else "in no set" for mark in dict.fromkeys(marks[row] for row in rows))
        return f"the rows of {source.name} {' or '.join(words)}"

    counts = Counter(table.labels[row] for row in training if table.labels[row])
    class_names, doubtful = names.ordered(counts), labels.missing(counts) if checks else ()

    def images(table: Table, rows: _Rows) -> Images:
        _check_rows(table, rows, doubtful)
        return _images(table, rows, class_names)

    trained = sets.Part(place(training), images(table, training))
    if twins := labels.twins(class_names):
        where = table.where(max(next(row for row in training if table.labels[row] == name) for name in twins))
        raise InputError(f"{where}: {twins[0]!r} and {twins[1]!r} may be one class; spell them alike, or rename one")
    held = sets.Part(place(validation), images(table, validation)) if validation else None
    if not held and validation_lists and (listed := _read_validation(validation_lists[0])).paths:
        held = sets.Part(listed.source.name, images(listed, range(len(listed.paths))))
    data = sets.dataset(f"the list {source}", class_names, trained, held, [*notes, *_repeats(trained.images)])
    if test:
        return sets.with_test(data, place(test), lambda: images(table, test))
    if not test_lists:
        return data

    def read_test() -> Images:
        listed = _read_test(test_lists[0])
        return images(listed, range(len(listed.paths)))

    return sets.with_test(data, test_lists[0].name, read_test)


def peek_shape(path: Path) -> Shape | None:
    table = csv_table.read(_find(path)[0][0] if path.is_dir() else path, 16)
    return decode.suitable_shape(table.files(range(len(table.paths)))) if table.paths else None


def _find(folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    outputs = predictions_in(folder)
    lists = [path for path in listing.files_in(folder, _is_list) if path not in outputs]
    training, validation, test = names.sets_of(lists, folder)
    return [path for path in training if "labels" in names.words(path.stem)] or training, validation, test


def _is_list(name: str) -> bool:
    return name.lower().endswith(csv_table.SUFFIXES)


def _is_named_plainly(source: Path) -> bool:
    words = names.words(source.stem)
    return bool(words) and {*names.SETS, "labels", "set", "data"}.issuperset(words)


def _divided(marks: Sequence[str]) -> tuple[_Rows, _Rows, _Rows]:
    """Return the training, validation and test rows. If none is for training, the next set is trained on."""

    def marked(*words: str | None) -> _Rows:
        return [row for row, mark in enumerate(marks) if mark in words] if present.intersection(words) else []

    present = set(marks)
    validation, test = (
        marked(next(filter(present.__contains__, words), None)) for words in (names.VALIDATION, names.TEST)
    )
    if training := marked("", *names.TRAINING):
        return training, validation, test
    return (validation, [], test) if validation else (test, [], [])


def _read_validation(source: Path) -> Table:
    if predictions.has_probabilities(source):
        raise InputError(
            f"{source} holds a model's predictions; move it away or, if its labels are right, remove its probabilities"
        )
    return csv_table.read(source)


def _read_test(source: Path) -> Table:
    if predictions.has_probabilities(source):
        raise sets.Unlabelled("it holds a model's predictions; if its labels are right, remove its probabilities")
    # A competition's test.csv has no labels.
    if not csv_table.layout_of(source) or not any((table := csv_table.read(source)).labels):
        raise sets.Unlabelled("it has no labels")
    return table


def _check_rows(table: Table, rows: _Rows, doubtful: Collection[str]) -> None:
    """A label that may stand for no value is a class if it is in quotes, or its image is in a folder of that name."""
    errors = set(filter(_SPREADSHEET_ERROR.fullmatch, set(table.labels)))
    unsure = []
    for row in rows:
        path, label = table.paths[row], table.labels[row]
        if not (path and label):
            raise InputError(f"{table.where(row)}: the {'label' if path else 'path'} is missing")
        if label in errors:
            raise InputError(f"{table.where(row)}: the label {label!r} is a spreadsheet's error")
        if label in doubtful and label not in re.split(r"[/\\]", path)[:-1]:
            unsure.append(row)
    if bare := set(unsure) - table.quoted(unsure):
        label = table.labels[min(bare)]
        raise InputError(
            f"{table.where(min(bare))}: the label {label} stands for a missing value; "
            f'label the image or remove the row, or write "{label}" in quotes if it is a class'
        )


def _images(table: Table, rows: _Rows, class_names: tuple[str, ...]) -> Images:
    number = names.Numbers(class_names)
    numbers: dict[str, int] = {}
    for row in rows:
        if (label := table.labels[row]) not in numbers:
            numbers[label] = number(label, table.where(row))
    return Images.of(table.files(rows), [numbers[table.labels[row]] for row in rows])


def _repeats(training: Images) -> Iterator[str]:
    uses = Counter(map(os.path.normpath, training.items))
    if repeated := [path for path, count in uses.items() if count > 1]:
        yield f"images that are listed more than once: {len(repeated):,}, such as {repeated[0]}"
