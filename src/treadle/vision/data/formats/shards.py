"""What TFRecord and WebDataset shards share. Each shard is indexed once, and an image is then read from its place.

So the order can be any permutation, and a run resumes at any update, with only the index in memory.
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

Index = list[list[Any]]
"""A row for each image of a shard."""


def find(path: Path, is_shard: Callable[[str], object]) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the training, validation and test shards in a folder, and in those of its folders that name a set."""
    if not path.is_dir():
        return [path] if is_shard(path.name) else [], [], []
    return names.sets_of(candidates(path, is_shard), path)


def candidates(root: Path, wanted: Callable[[str], object]) -> list[Path]:
    sets = set(names.SETS)
    places = [root, *(folder for folder in listing.subfolders(root) if sets.intersection(names.words(folder.name)))]
    return [file for place in places for file in listing.files_in(place, wanted)]


def place(paths: Sequence[Path], dataset: Path) -> str:
    """Return a pattern such as `train-*.tar (12 shards)`."""
    texts = [str(path.relative_to(dataset)) if path != dataset else path.name for path in paths]
    if len(texts) == 1:
        return texts[0]
    start = os.path.commonprefix(texts).rstrip(digits)  # noqa: RUF071
    end = os.path.commonprefix([text[len(start) :][::-1] for text in texts]).rstrip(digits)[::-1]  # noqa: RUF071
    return f"{start}*{end} ({len(texts):,} shards)"


def indexes(paths: Sequence[Path], scan: Callable[[Path], Index]) -> list[tuple[str, Index]]:
    _check_complete(paths)

    def index(path: Path) -> tuple[str, Index]:
        return str(path), cache.remembered(f"{scan.__module__} 2", [path], lambda: scan(path))

    pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="treadle-index")
    try:
        found = list(pool.map(index, paths))
    finally:
        pool.shutdown(cancel_futures=True)
    if paths and not any(rows for _, rows in found):
        raise InputError(f"{paths[0]} holds no images")
    return found


def gaps(sets: Iterable[Sequence[Path]]) -> list[str]:
    """Return a note for each numbered series that skips a number. With no `-of-N`, that may be on purpose."""
    series: dict[Path, set[int]] = {}
    for path in chain(*sets):
        if (match := re.fullmatch(r"(.*?)(\d{1,18})(\D*)", path.name)) and not match[1].endswith("-of-"):
            series.setdefault(path.with_name(f"{match[1]}*{match[3]}"), set()).add(int(match[2]))
    notes = []
    for pattern, numbers in series.items():
        if count := max(numbers) - min(numbers) + 1 - len(numbers):
            first = min({number + 1 for number in numbers} - numbers)
            notes.append(f"numbers that the shards {pattern} skip: {count:,}, such as {first}")
    return notes


def _check_complete(paths: Sequence[Path]) -> None:
    series: dict[tuple[Path, str, int], set[int]] = {}
    for path in paths:
        if match := re.fullmatch(r"(.*?)(\d+)-of-(\d{1,7})\D*", path.name):
            series.setdefault((path.parent, match[1], int(match[3])), set()).add(int(match[2]))
    for (folder, prefix, count), numbers in series.items():
        if len(numbers) < count:
            missing = min(set(range(count in numbers, count + 1)) - numbers)
            raise InputError(
                f"{folder} has {len(numbers)} of the {count} shards {prefix}*; number {missing} is missing"
            )
