"""Code shared by the TFRecord and WebDataset readers. Each shard is indexed once, and images are read by offset.

Random access allows a full shuffle and resuming at any update, with only the index in memory.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from string import digits
from typing import Any

from treadle.errors import InputError
from treadle.vision.data import cache, listing, names
from treadle.vision.data.dataset import Dataset, ImageSet

Index = list[list[Any]]
"""One row for each image in a shard: its offset and size, then the format's own fields."""
Indexes = list[tuple[str, Index]]
"""The path and the index of each shard in a set."""
ToImages = Callable[[Indexes], ImageSet]


def load(
    path: Path,
    format_name: str,
    is_shard: Callable[[str], object],
    scan: Callable[[Path], Index],
    classes: Callable[[Indexes], tuple[tuple[str, ...], ToImages]],
) -> Dataset:
    """Read a sharded dataset. `scan` indexes one shard; `classes` returns the class names and an `ImageSet` builder."""
    training, validation, test = shard_sets = find(path, is_shard)
    training_indexes, validation_indexes = _read_indexes(training, scan), _read_indexes(validation, scan)
    class_names, to_images = classes(training_indexes)
    notes, places = tuple(_numbering_gaps(shard_sets)), {"train": location(training, path)}
    data = Dataset(f"{format_name} in {path}", class_names, to_images(training_indexes), None, notes, places=places)
    if validation:
        data = data.with_validation(location(validation, path), to_images(validation_indexes))
    return data.with_test(location(test, path), lambda: to_images(_read_indexes(test, scan))) if test else data


def find(path: Path, is_shard: Callable[[str], object]) -> list[list[Path]]:
    """Return the training, validation and test shards in `path` and in subfolders such as `train/` and `val/`."""
    if not path.is_dir():
        return [[path] if is_shard(path.name) else [], [], []]
    return names.partition_files(candidates(path, is_shard), path)


def candidates(root: Path, name_filter: Callable[[str], object]) -> list[Path]:
    set_folders = [folder for folder in listing.subfolders(root) if set(names.words(folder.name)) & set(names.SETS)]
    return [file for folder in (root, *set_folders) for file in listing.files_in(folder, name_filter)]


def location(paths: Sequence[Path], root: Path) -> str:
    """Describe shards for the user with a pattern, such as `train-*.tar (12 shards)`."""
    texts = [str(path.relative_to(root)) if path != root else path.name for path in paths]
    if len(texts) == 1:
        return texts[0]
    prefix = os.path.commonprefix(texts).rstrip(digits)  # noqa: RUF071
    suffix = os.path.commonprefix([text[len(prefix) :][::-1] for text in texts]).rstrip(digits)[::-1]  # noqa: RUF071
    return f"{prefix}*{suffix} ({len(texts):,} shards)"


def _read_indexes(paths: Sequence[Path], scan: Callable[[Path], Index]) -> Indexes:
    check_complete(paths)

    def index(path: Path) -> tuple[str, Index]:
        return str(path), cache.memoize(f"{scan.__module__} 2", [path], lambda: scan(path))

    pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="treadle-index")
    try:
        indexes = list(pool.map(index, paths))
    finally:
        pool.shutdown(cancel_futures=True)
    if paths and not any(rows for _, rows in indexes):
        raise InputError(f"{paths[0]} holds no images")
    return indexes


def _numbering_gaps(shard_sets: Iterable[Sequence[Path]]) -> list[str]:
    """Return a note for each gap in shard numbers. It is no error, because names without `-of-N` promise no count."""
    series: dict[Path, set[int]] = {}
    for path in chain(*shard_sets):
        if (match := re.fullmatch(r"(.*?)(\d{1,18})(\D*)", path.name)) and not match[1].endswith("-of-"):
            series.setdefault(path.with_name(f"{match[1]}*{match[3]}"), set()).add(int(match[2]))
    notes = []
    for pattern, numbers in series.items():
        if count := max(numbers) - min(numbers) + 1 - len(numbers):
            first = min({number + 1 for number in numbers} - numbers)
            notes.append(f"shards may be missing: the numbering of {pattern} skips {first} ({count:,} skipped in all)")
    return notes


def check_complete(paths: Sequence[Path]) -> None:
    series: dict[tuple[Path, str, int], set[int]] = {}
    for path in paths:
        if match := re.fullmatch(r"(.*?)(\d+)-of-(\d{1,7})(\D*|-[0-9a-f]+\.parquet)", path.name):
            series.setdefault((path.parent, match[1], int(match[3])), set()).add(int(match[2]))
    for (folder, prefix, count), numbers in series.items():
        if len(numbers) < count:
            missing = min(set(range(count in numbers, count + 1)) - numbers)
            found = f"{len(numbers)} of the {count} shards {prefix}*"
            raise InputError(f"{folder} has {found}; number {missing} is missing")
