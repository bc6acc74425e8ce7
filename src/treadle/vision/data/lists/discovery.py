"""Decides whether lists define a folder's dataset, and which files form each set."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.errors import InputError
from treadle.vision.data import listing, names
from treadle.vision.data.formats import folders, shards
from treadle.vision.data.lists import columns, image_paths, predictions
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables import readers
from treadle.vision.data.tables.table import Table

_HELD_OUT = ("validation", "test")
_SAMPLE_ROWS = 50
_MAX_LISTS = 200
"""Only this many files of a kind are parsed, since some datasets have one for every image."""
_STORAGE = re.compile(r"(.*[^a-z])?(part|images?|imgs?|batch|chunk|shard)[-_ ]?\d*")
"""Folders such as images_001 and HAM10000_images_part_1 divide a download. Beside a list, they are not classes."""


class Lists(NamedTuple):
    root: Path
    training: Sequence[Path]
    validation: Sequence[Path] = ()
    test: Sequence[Path] = ()


def from_file(source: Path) -> Lists:
    in_own_folder = source.parent.name.lower() in names.LIST_FOLDERS
    return Lists(source.parent.parent if in_own_folder else source.parent, [source])


def finder_for(lists: Lists, reading: Reading) -> image_paths.Finder:
    return image_paths.Finder(reading.image_dir or lists.root, only_root=bool(reading.image_dir))


def in_folder(root: Path, reading: Reading) -> Lists | None:
    """Return the lists in `root`, or in folders such as train/ and annotations/, unless class folders come first."""
    classes = [folder for folder in folders.class_folders(root) if folder.name.lower() not in names.LIST_FOLDERS]
    has_classes = len(classes) > 1 and (reading.legacy or not _are_storage(classes))
    # These options ask for a list. A model's own columns do only if a list has them.
    flags = {"label-column": reading.label_columns, "path-column": reading.path_column, "image-dir": reading.image_dir}
    demanded = any(flags[flag] for flag in flags.keys() - reading.optional)
    demanded = demanded or reading.task in ("multi-label", "regression")
    finder, found = finder_for(Lists(root, ()), reading), dict[tuple[bool, ...], Lists]()
    for sources in _candidates(root):
        training, validation, test = names.partition_files(sources, root)
        only_held_out = all(names.set_of(x.stem if x.parent == root else x.parent.name) in _HELD_OUT for x in training)
        if has_classes and only_held_out and classes[0].parent != root:
            continue  # A list of test labels does not replace the class folders in train/.
        sampled = training[:1] if (is_sharded := _is_sharded(sources)) else training
        if has_classes and not (demanded or reading.label_columns):
            sampled = [path for path in sampled if path.parent == root and readers.for_name(path.name) is readers.CSV]
        samples = {path: table for path in sampled if (table := _sample(path, reading, finder)) is not None}
        named = {path: table for path, table in samples.items() if _has_named_labels(table, reading)}
        if has_classes and not demanded:
            samples = {path: table for path, table in samples.items() if _overrides_classes(table, root, reading)}
        if not (samples := named or samples):
            continue
        labelled = [path for path, table in samples.items() if _has_labels(table, reading)]
        if not is_sharded:
            training = [x for x in labelled if "labels" in names.words(x.stem)] or labelled or list(samples)
            validation, test = _labelled_first(validation), _labelled_first(test)
        faults = bool(reading.label_columns and not named), only_held_out, not labelled
        found.setdefault(faults, Lists(root, training, validation, test))
        if not any(faults):
            break
    return _checked(found[min(found)]) if found else None


def faulty(root: Path, *, any_name: bool) -> Lists | None:
    """Return a list that cannot be used, but seems meant as the dataset. Reading it reports what is wrong."""
    for sources in _candidates(root):
        for path in names.partition_files(sources, root)[0]:
            is_named = {*names.TRAINING, "labels", "metadata"}.intersection(names.words(path.stem))
            is_table = path.suffix.lower() not in (".txt", ".json")
            if (any_name and (is_named or is_table)) or (is_named and is_table and not _parses(path)):
                return Lists(root, [path])
    return None


def _are_storage(folders: Sequence[Path]) -> bool:
    """Whether folders that could be classes rather hold a list's images, as `images/` does beside `masks/`."""
    own = [folder.name.lower() for folder in folders]
    if all(map(_STORAGE.fullmatch, own)) or not {"images", "imgs", "img", "train_images"}.isdisjoint(own):
        return True
    lists = listing.files_in(folders[0].parent, readers.for_name) if "train" in own else []
    return any({"train", "labels"}.intersection(names.words(path.stem)) for path in lists)


def _candidates(root: Path) -> Iterator[list[Path]]:
    """Yield groups of files that may be the lists of one dataset: those of one kind, in one place."""
    subfolders = listing.subfolders(root)
    set_folders = [folder for folder in subfolders if names.set_of(folder.name)]
    others = ([folder] for folder in subfolders if folder.name.lower() in (*names.LIST_FOLDERS, "data"))
    for place in ([root], set_folders, *others):
        files = [path for folder in place for path in listing.files_in(folder, readers.for_name)]
        for reader in readers.READERS:
            own = [path for path in files if path.name.lower().endswith(reader.suffixes)]
            if len(own) > _MAX_LISTS and not reader.sharded:
                own = [path for path in own if not any(map(str.isdigit, path.stem))][:_MAX_LISTS]
            if sources := [path for path in own if readers.may_be_list(path) and not predictions.is_stray(path)]:
                yield sources


def _sample(source: Path, reading: Reading, finder: image_paths.Finder) -> Table | None:
    """Return a file's first rows if they hold images, or name files that exist."""
    with suppress(InputError, OSError):
        table = readers.read([source], reading, _SAMPLE_ROWS, strict=False)
        path = columns.path_column(table, reading)
        # A CSV file counts even if its images are missing, so that the error is about them.
        if path in table.images or (readers.for_name(source.name) is readers.CSV and columns.names_images(table, path)):
            return table
        labels = table.text(known[0]) if (known := columns.known_label(table, path)) else ()
        set_name = names.set_of(source.stem) or "train"
        try:
            hits = finder.find(image_paths.Request(table.text(path), source, table.where, set_name, labels)).hits
        except InputError:  # Its ids match several files each, which reading the list will report.
            return table if _repeats_labels(table, reading) else None
        return table if 2 * hits >= len(table) else None
    return None


def _parses(source: Path) -> bool:
    with suppress(InputError):
        readers.read([source], Reading(), _SAMPLE_ROWS)
        return True
    return False


def _has_named_labels(table: Table, reading: Reading) -> bool:
    with suppress(InputError):
        return bool(columns.named_labels(table, reading))
    return False


def _has_labels(table: Table, reading: Reading) -> bool:
    with suppress(InputError):
        return bool(columns.choose(table, reading))
    return False


def _repeats_labels(table: Table, reading: Reading) -> bool:
    """Whether some rows have the same label, which tells a list of images' ids from a table of classes' ids."""
    with suppress(InputError):
        labels = table.with_columns(columns.choose(table, reading).labels)
        return len(set(zip(*labels.columns, strict=True))) < len(table)
    return False


def _overrides_classes(table: Table, root: Path, reading: Reading) -> bool:
    """A list beside class folders may be unrelated, so it must be a CSV file called train or labels."""
    source, path = table.source, columns.path_column(table, reading)
    is_named = {*names.TRAINING, "labels"}.intersection(names.words(source.stem)) or len(listing.subfolders(root)) < 2
    if not (is_named and source.parent == root and readers.for_name(source.name) is readers.CSV):
        return False
    has_labels = bool(columns.known_label(table, path))
    with suppress(InputError):
        has_labels = has_labels or (not reading.legacy and len(columns.choose(table, reading).labels) > 1)
    return has_labels and (columns.names_images(table, path) or not len(table) or _repeats_labels(table, reading))


def _labelled_first(sources: Sequence[Path]) -> list[Path]:
    """Return one of a held-out set's lists: test_labels.csv rather than test.csv."""
    return sorted(sources, key=lambda path: "labels" not in names.words(path.stem))[:1]


def _is_sharded(sources: Sequence[Path]) -> bool:
    return bool((reader := readers.for_name(sources[0].name)) and reader.sharded)


def _checked(lists: Lists) -> Lists:
    first, *others = lists.training
    if _is_sharded(lists.training):
        shards.check_complete([*lists.training, *lists.validation, *lists.test])
        others = [path for path in others if _series(path) != _series(first)]
    if others:
        raise InputError(f"{lists.root} holds both {first.name} and {others[0].name}; pass one of them as the dataset")
    return lists


def _series(shard: Path) -> str:
    """Return what the shards of one set have in common: their name without its numbers and hashes."""
    return re.sub(r"[0-9a-f]{8,}|[\d\W_]", "", shard.stem)
