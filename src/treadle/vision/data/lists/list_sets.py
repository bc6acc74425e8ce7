"""Reads a dataset from lists of images and labels, and decides which rows form each set."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data import archives, groups, labels, listing, names
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import SETS, Dataset, ImageSet, ShardItem, UnlabelledTestSet
from treadle.vision.data.formats import shards
from treadle.vision.data.lists import columns, discovery, image_paths, predictions, split_columns, targets
from treadle.vision.data.lists.columns import Columns
from treadle.vision.data.lists.discovery import Lists
from treadle.vision.data.loading import decode
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables import readers
from treadle.vision.data.tables.table import Table

_PLACEHOLDERS = {"-1", "?", "-", "unknown", "unlabeled", "unlabelled"}
"""What stands in the label column of test rows whose labels are secret."""
_MIN_ROWS_FOR_PLACEHOLDER = 20


@dataclass(frozen=True)
class _Part:
    """The rows of one set."""

    table: Table
    columns: Columns
    location: str

    def with_rows(self, rows: Sequence[int]) -> "_Part":
        return replace(self, table=self.table.with_rows(rows))

    @cached_property
    def labels(self) -> Table:
        return targets.prepared(self.table.with_columns(self.columns.labels))

    @cached_property
    def labelled_rows(self) -> list[int]:
        return [row for row, cells in enumerate(zip(*self.labels.columns, strict=True)) if any(cells)]

    @property
    def hints(self) -> list[str]:
        """Each row's label, which may be the name of its image's folder."""
        return self.labels.text(0) if len(self.columns.labels) == 1 else []

    def items(self, finder: image_paths.Finder, set_name: str) -> list[str | ShardItem]:
        table, column = self.table, self.columns.path
        items: list[str | ShardItem] = [*(table.images[column]() if column in table.images else table.text(column))]
        rows = [row for row, item in enumerate(items) if isinstance(item, str)]
        cells = [str(items[row]) for row in rows]
        if "" in cells:
            raise InputError(f"{table.where(rows[cells.index('')])}: the path is missing")
        hints = self.hints if len(rows) == len(items) else []
        found = finder.find(image_paths.Request(cells, table.source, lambda i: table.where(rows[i]), set_name, hints))
        if rows and not found.hits:
            raise _no_images(table, table.header[column], cells[0], finder.root)
        for row, path in zip(rows, found.paths, strict=True):
            items[row] = path
        return items


def load(lists: Lists, reading: Reading) -> Dataset:
    finder, notes = discovery.finder_for(lists, reading), list[str]()
    parts, test_error = _read_parts(lists, reading, finder, notes)
    training = parts["train"]
    found = targets.infer(training.labels, [part.labels for part in parts.values() if part is not training], reading)
    for name, part in parts.items():
        may_lack_labels = found.task != "multi-label" and (part.table.in_progress or name == "test")
        if may_lack_labels and (blank := len(part.table) - len(part.labelled_rows)):
            notes.append(f"not using {blank:,} images of {part.location}: they have no label")
            parts[name] = part.with_rows(part.labelled_rows)
    group_cells: dict[str, list[str]] = {}

    def to_images(set_name: str) -> ImageSet:
        if set_name == "test" and test_error:
            raise test_error[1]
        part = parts[set_name]
        encoded = found.encode(part.labels, part.table.text(part.columns.path))
        items = part.items(finder, set_name)
        images = ImageSet(np.fromiter(items, object, len(items)), encoded)
        keys = [os.path.normpath(item) if isinstance(item, str) else item for item in items]
        if len(first := {key: row for row, key in reversed(list(enumerate(keys)))}) < len(keys):
            first_rows = np.array([first[key] for key in keys])
            if found.task == "multi-label":
                images = targets.merge_rows(images, first_rows)
            elif set_name == "train":
                notes.append(_check_repeats(part, images, first_rows, reading))
        if part.columns.group is not None:
            cells = part.table.text(part.columns.group)
            group_cells[set_name] = cells if images.rows is None else [cells[row] for row in images.rows]
        return images

    kind = "the list" if len(lists.training) == 1 else "parquet files in"
    description = f"{kind} {lists.training[0] if len(lists.training) == 1 else lists.root}"
    places = {"train": training.location}
    data = Dataset(description, found.names, to_images("train"), None, places=places, task=found.task)
    if "validation" in parts:
        data = data.with_validation(parts["validation"].location, to_images("validation"))
    data = replace(data, notes=tuple(filter(None, [*notes, *_label_notes(data, training, found, reading)])))
    if "test" in parts or test_error:
        data = data.with_test(test_error[0] if test_error else parts["test"].location, lambda: to_images("test"))
    if training.columns.group is not None:
        origin = f"the column {training.table.header[training.columns.group]}"
        data = groups.assign(data, {name: group_cells[name] for name in group_cells if name in data.sets}, origin)
    absent = {"validation", "test"} - {*parts, "test" if test_error else "", "validation" if lists.validation else ""}
    unlisted = [] if reading.image_dir else _unlisted_folders(data, lists.root, absent)
    return data.with_ignored(unlisted, "no list gives labels for its images")


def peek_shape(lists: Lists, reading: Reading) -> Shape | None:
    table = readers.read(lists.training, reading, decode.PEEK_IMAGES)
    part = _Part(table, Columns(columns.path_column(table, reading), ()), "")
    return decode.peek_shape(part.items(discovery.finder_for(lists, reading), "train"))


def _read_parts(
    lists: Lists, reading: Reading, finder: image_paths.Finder, notes: list[str]
) -> tuple[dict[str, _Part], tuple[str, Exception] | None]:
    """Return the rows of each set. If the test set is unusable, return its location and the reason in its place."""
    table = _read(lists.training, reading, notes)
    if not len(table):
        raise InputError(f"{table.source} lists no images" + "".join(f"; {note}" for note in notes))
    whole = _Part(table, columns.choose(table, reading), shards.location(lists.training, lists.root))
    row_sets = _sets_by_column(whole, reading)
    if row_sets is None and not (lists.validation or lists.test or reading.legacy):
        row_sets = _sets_by_folder(whole, finder)
    parts = _divide(whole, row_sets, notes) if row_sets else {"train": whole}
    for name, sources in {"validation": lists.validation, "test": lists.test}.items():
        if name in parts or not sources:
            continue
        location = shards.location(sources, lists.root)
        try:
            if len((part := _read_held_out(name, sources, whole, reading, notes)).table):
                parts[name] = replace(part, location=location)
        except (InputError, OSError) as error:
            if name == "test":
                return parts, (location, error)
            if not isinstance(error, UnlabelledTestSet):
                raise
            notes.append(f"the validation set, {location}, is not used: {error}")
    if "test" in parts and not reading.legacy and (reason := _why_unlabelled(parts["test"], parts["train"])):
        return parts, (parts.pop("test").location, UnlabelledTestSet(reason))
    return parts, None


def _read(sources: Sequence[Path], reading: Reading, notes: list[str]) -> Table:
    table = readers.read(sources, reading)
    notes += table.notes
    if table.source.name.lower() == columns.ROBOFLOW_LIST and (column := table.find("Unlabeled")) is not None:
        rows = [row for row, cell in enumerate(table.columns[column]) if cell != "1"]
        if count := len(table) - len(rows):
            notes.append(f"not using {count:,} images that {table.source} marks as Unlabeled")
        table = table.with_rows(rows).with_columns([i for i in range(len(table.header)) if i != column])
    if len(table.header) == 1 and not table.images:  # Paths such as `pizza/1001`, and nothing else.
        parents = [cell.replace("\\", "/").rpartition("/")[0].rpartition("/")[2] for cell in table.text(0)]
        if all(parents) and len(set(parents)) > 1 and not all(map(names.set_word, set(parents))):
            heading = table.header[0] if table.has_header else "path"
            return replace(table, header=(heading, "folder"), columns=[*table.columns, parents], has_header=True)
    return table


def _read_held_out(name: str, sources: Sequence[Path], training: _Part, reading: Reading, notes: list[str]) -> _Part:
    """Read a validation or test list, with the training list's label columns in the same order."""
    if predictions.has_outputs(sources[0]):
        advice = "if its labels are right, remove its probabilities"
        if name == "test":
            raise UnlabelledTestSet(f"it holds a model's predictions; {advice}")
        raise InputError(f"{sources[0]} holds a model's predictions; move it away or, {advice}")
    table, wanted = _read(sources, reading, notes), [training.table.header[i] for i in training.columns.labels]
    if not len(table):
        return _Part(table, training.columns, "")
    # Its columns need not have the headings that the flags name.
    lenient = replace(reading, optional=frozenset({"path-column"}))
    try:
        path = columns.path_column(table, lenient)
    except InputError:
        if name == "test" and not any(table.find(heading) is not None for heading in wanted):
            raise UnlabelledTestSet("it has no labels") from None
        raise
    if table.source.name.lower() == columns.ROBOFLOW_LIST:
        table = _with_classes(table, path, wanted)
    found = [table.find(heading) if table.has_header == training.table.has_header else None for heading in wanted]
    label_columns = tuple(column for column in found if column is not None and column != path)
    if not label_columns and len(wanted) == 1 and not (reading.label_columns and table.has_header):
        label_columns = columns.known_label(table, path)
    if not label_columns and (name == "test" or len(table.header) == 1):
        raise UnlabelledTestSet("it has no labels")
    if len(label_columns) < len(wanted):
        missing = next(heading for heading, column in zip(wanted, found, strict=True) if column in (None, path))
        raise InputError(f"{table.source} has no column {missing!r}, which has labels in {training.location}")
    group = None if training.columns.group is None else table.find(training.table.header[training.columns.group])
    if group is None and training.columns.group is not None:
        heading = training.table.header[training.columns.group]
        if reading.group_column and "group-column" not in reading.optional:
            raise InputError(f"{table.source} has no column {heading!r} for --group-column")
        notes.append(f"{table.source.name} has no column {heading}, so it may share groups with the training set")
    return _Part(table, Columns(path, label_columns, group), "")


def _with_classes(table: Table, path: int, class_names: Sequence[str]) -> Table:
    """Add the columns that a set of Roboflow's lacks, since it lists only the classes that it has images of."""
    class_index = names.ClassIndex(class_names)
    for column, heading in enumerate(table.header):
        if column != path and "1" in table.columns[column]:
            class_index(heading, table.source)
    absent = [name for name in class_names if table.find(name) is None]
    return replace(
        table, header=(*table.header, *absent), columns=[*table.columns, *[["0"] * len(table)] * len(absent)]
    )


def _sets_by_column(part: _Part, reading: Reading) -> Sequence[str] | None:
    table, taken = part.table, {part.columns.path, *part.columns.labels, part.columns.group}
    if reading.legacy:
        taken |= {index for index, key in enumerate(table.keys) if key not in split_columns.LEGACY_HEADINGS}
    candidates = [
        (heading, table.text(index))
        for index, heading in enumerate(table.header)
        if index not in taken and split_columns.is_candidate(heading, table.columns[index])
    ]
    return split_columns.row_sets(candidates, table.where)


def _sets_by_folder(part: _Part, finder: image_paths.Finder) -> list[str] | None:
    """If a list's paths all lead through folders such as train/ and test/, return each row's."""
    cells, hints = part.table.text(part.columns.path), part.hints
    if not (cells and all(cells) and any(names.set_of(x.name) == "train" for x in _near_folders(finder.root))):
        return None
    found = finder.find(image_paths.Request(cells, part.table.source, part.table.where, "train", hints))
    folders = [os.path.dirname(path).removeprefix(names.slashed(finder.root)) for path in found.paths]  # noqa: PTH120
    words = {folder: next(filter(None, map(names.set_word, folder.split("/"))), None) for folder in set(folders)}
    row_sets = [words[folder] or "" for folder in folders]
    are_classes = row_sets == [hint.lower() for hint in hints]
    kinds = set(map(names.set_of, set(row_sets)))
    return row_sets if "train" in kinds and len(kinds) > 1 and None not in kinds and not are_classes else None


def _near_folders(root: Path) -> list[Path]:
    with suppress(OSError):
        folders = listing.subfolders(root)
        return folders + [
            inner for x in folders if x.name.lower() in ("images", "data") for inner in listing.subfolders(x)
        ]
    return []


def _divide(whole: _Part, row_sets: Sequence[str], notes: list[str]) -> dict[str, _Part]:
    parts, source = {}, whole.location
    for name, rows in zip(SETS, names.partition(row_sets, ("", *names.TRAINING)), strict=True):
        words = (f"marked {word}" if word else "in no set" for word in dict.fromkeys(row_sets[row] for row in rows))
        location = source if len(rows) == len(row_sets) else f"the rows of {source} {' or '.join(words)}"
        if rows:
            parts[name] = replace(whole.with_rows(rows), location=location)
    if unused := len(row_sets) - sum(len(part.table) for part in parts.values()):
        notes.append(f"not using {unused:,} rows of {source}: they are in a second validation or test set")
    return parts


def _why_unlabelled(test: _Part, training: _Part) -> str | None:
    """Return why a test set's labels are not real ones, if they are not."""
    if not test.labelled_rows:
        return "it has no labels"
    rows = set(zip(*test.labels.columns, strict=True))
    if len(rows) > 1 or len(known := set(zip(*training.labels.columns, strict=True))) == 1:
        return None
    (row,) = rows
    is_marker = row not in known and all(str(x).lower() in _PLACEHOLDERS or labels.is_missing(str(x)) for x in row)
    if is_marker or len(test.table) >= _MIN_ROWS_FOR_PLACEHOLDER:
        return f"it has no labels, only {test.labels.text(0)[0]!r} in every row"
    return None


def _check_repeats(part: _Part, images: ImageSet, first_rows: NDArray[np.int64], reading: Reading) -> str:
    """Return a note on the images that are listed twice. Refuse them if the list may have a row for each label."""
    differs = (images.labels != images.labels[first_rows]).reshape(len(images), -1).any(1)
    conflicts, counts = len(set(first_rows[differs])), Counter(first_rows.tolist())
    if reading.task is None and images.labels.ndim == 1 and conflicts >= max(2, len(counts) / 20):
        row = int(differs.argmax())
        raise InputError(
            f"{part.table.where(row)}: {images.name(row)} is listed again with another label, like {conflicts - 1:,} "
            "more images; add --task multi-label to give each all its labels, or --task single-label to keep the rows"
        )
    repeated = [row for row, count in counts.items() if count > 1]
    example = os.path.normpath(images.name(repeated[0]))
    return f"some images are listed more than once ({len(repeated):,}), such as {example}"


def _label_notes(data: Dataset, training: _Part, found: targets.Targets, reading: Reading) -> list[str | None]:
    table, chosen = training.table, training.columns
    notes = [found.note, None if reading.group_column or reading.group_pattern else columns.group_hint(table, chosen)]
    if len(chosen.labels) == 1 and not (
        columns.named_labels(table, reading) or columns.known_label(table, chosen.path)
    ):
        notes.insert(0, f"the labels are from the column {table.header[chosen.labels[0]]}")
    if data.task == "multi-label" and len(chosen.labels) == 1 and (count := len(table) - len(training.labelled_rows)):
        notes.append(f"{count:,} training images have an empty cell, so they count as having none of the labels")
    return notes


def _unlisted_folders(data: Dataset, root: Path, set_names: Collection[str]) -> list[str]:
    """Return the folders of these sets, such as a competition's test/, from which no image is listed."""
    folders = [f"{x}/" for x in _near_folders(root) if names.set_of(x.name) in set_names and listing.has_images(x)]
    return [x for x in folders if not any(name.startswith(x) for each in data.sets.values() for name in each.names())]


def _no_images(table: Table, heading: str, example: str, root: Path) -> InputError:
    advice = "name their folder with --image-dir, or another column with --path-column"
    if example.startswith(("http://", "https://", "s3://", "gs://")):
        advice = f"download them, and {advice}"
    elif root.is_dir() and (packed := listing.files_in(root, archives.is_archive)):
        advice = f"unpack {packed[0].name}, or {advice}"
    column = f"the column {heading} of {table.source}"
    return InputError(f"no image in {column}, such as {example!r}, is found under {root}; {advice}")
