"""Finds the files that a list means: by path, by an id without the extension, or by a path from another machine."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from treadle.errors import InputError
from treadle.vision.data import listing, names

_SAMPLE = 20
_IMAGE_WORDS = {"image", "images", "img", "imgs"}
_NUMBER = re.compile(r"0*(\d+)(\.0+)?")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""Label Studio puts this before the name of an uploaded file."""


class Request(NamedTuple):
    cells: Sequence[str]
    source: Path
    """The list, whose folder is searched first."""
    where: Callable[[int], str]
    set_name: str = "train"
    labels: Sequence[str] = ()
    """Each row's label, which decides between files of one name in several class folders."""


class Found(NamedTuple):
    paths: list[str]
    """For a row whose file was not found, where it should have been."""
    hits: int


class Finder:
    """Searches the list's folder and then `root`, or with `only_root` just that. Each folder is listed at most once."""

    def __init__(self, root: Path, *, only_root: bool = False) -> None:
        self.root, self._only_root = root, only_root
        self._tree = cache(_Tree)
        self._last: tuple[object, Found] | None = None

    def find(self, request: Request) -> Found:
        key = request.cells, request.source, request.set_name, request.labels
        if self._last is None or self._last[0] != key:  # A list is searched for its sets' folders, and then again.
            self._last = key, self._find(request)
        return self._last[1]

    def _find(self, request: Request) -> Found:
        listed, stem = list(map(_to_path, request.cells)), request.source.stem
        folders = list(dict.fromkeys([self.root if self._only_root else request.source.parent, self.root]))
        subfolders = "", stem, f"{stem}_images", "images"
        prefixes = [f"{names.slashed(folder / name)}/" for folder in folders for name in subfolders]

        def joined(prefix: str, paths: Sequence[str]) -> list[str]:
            return [path if os.path.isabs(path) else prefix + path for path in paths]  # noqa: PTH117

        direct = joined(max(prefixes, key=lambda x: sum(map(os.path.isfile, joined(x, listed[:_SAMPLE])))), listed)
        found = [path if os.path.isfile(path) else None for path in direct]  # noqa: PTH113
        for lenient, folder in ((lenient, folder) for lenient in (False, True) for folder in folders):
            # Lenient matching could take another image for a missing one, so it is only for lists that need it wholly.
            if not all(found) and not (lenient and any(found)):
                found = self._tree(folder).search(request, listed, found, lenient=lenient)
            if any(found):
                break
        return Found([path or guess for path, guess in zip(found, direct, strict=True)], sum(map(bool, found)))


class _Tree:
    """The image files under one folder, indexed by the last components of their paths."""

    def __init__(self, folder: Path) -> None:
        self._prefix, self._files = names.slashed(os.path.join(folder, "")), list[str]()  # noqa: PTH118
        with suppress(OSError):
            self._files += (names.slashed(path).removeprefix(self._prefix) for path in listing.images_under(folder))
        self._index, self._merit = cache(self._make_index), cache(_folder_merit)

    def search(
        self, request: Request, listed: Sequence[str], known: Sequence[str | None], *, lenient: bool
    ) -> list[str | None]:
        """Return each row's file. `known` has those that are already found."""
        found, winners, losers = list(known), set[str](), set[str]()
        for row, path in enumerate(listed):
            label = request.labels[row] if request.labels else ""
            candidates = self._candidates(path, label, lenient=lenient)
            if not (best := (found[row] or "").removeprefix(self._prefix)) and candidates:
                best = self._best(candidates, path, label, request, row)
                found[row] = self._prefix + best
            if len(candidates) > 1:
                winners.add(_folder(best))
                losers.update(_folder(other) for other in candidates if other != best)
        # A file's absence must not let its namesake in masks/ or test/ stand in for it, nor one that another row lists.
        rivals, owners = {self._prefix + folder for folder in losers - winners}, dict[str, str]()
        if not rivals and len(files := [*filter(None, found)]) == len(set(map(os.path.normpath, files))):
            return found
        for row in sorted(range(len(found)), key=lambda row: (not known[row], not _same_name(listed[row], found[row]))):
            if file := found[row]:
                key = names.casefold(names.slashed(os.path.normpath(listed[row])))
                owner = owners.setdefault(os.path.normpath(file), key)
                is_shared = owner != key and _key(owner, 99, False) != _key(key, 99, False)
                if not known[row] and (is_shared or _folder(file) in rivals):
                    found[row] = None
        return found

    def _candidates(self, path: str, label: str, *, lenient: bool) -> list[str]:
        parts = [part for part in path.split("/") if part not in ("", ".")]
        in_own_folder = len(parts) > 1 and names.casefold(parts[-2]) in self._folder_names
        depths = range(min(len(parts), 8), in_own_folder, -1) if lenient else [len(parts)] * bool(parts)
        suffix = "" if lenient or not names.is_image(path) else path[path.rfind(".") :].lower()
        for depth in depths:
            files = self._index(depth, lenient).get(_key(path, depth, lenient), [])
            if len(files) > _SAMPLE and label:  # Each of many classes may have a 1.jpg. Avoid ranking them all.
                files = self._index(depth + 1, lenient).get(_key(f"{label}/{path}", depth + 1, lenient)) or files
            if files := [file for file in files if file.lower().endswith(suffix)]:
                return files
        return []

    def _best(self, candidates: list[str], path: str, label: str, request: Request, row: int) -> str:
        def merit(file: str) -> tuple[object, ...]:
            in_set, in_images = self._merit(_folder(file), request.set_name)
            in_class = names.casefold(label) in names.casefold(file).split("/")[:-1]
            is_direct = file.count("/") == path.count("/")
            return in_set, in_class, is_direct, in_images, _same_name(path, file), file.endswith(path)

        if len(candidates) == 1:
            return candidates[0]
        first, second, *_ = sorted(sorted(candidates), key=merit, reverse=True)
        if merit(first) == merit(second):
            raise InputError(
                f"{request.where(row)}: {request.cells[row]!r} may be {first} or {second}; "
                "list the full path, or name the images' folder with --image-dir"
            )
        return first

    @cached_property
    def _folder_names(self) -> set[str]:
        return {names.casefold(name) for folder in set(map(_folder, self._files)) for name in folder.split("/")}

    def _make_index(self, depth: int, lenient: bool) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for file in self._files:
            if file.count("/") + 1 >= depth:
                index.setdefault(_key(file, depth, lenient), []).append(file)
        return index


def _to_path(cell: str) -> str:
    """Return the path in a cell, which may be a Windows path, a URL, or a link into Label Studio."""
    path = cell.replace("\\", "/")
    if (path.startswith(("/data/upload/", "/data/local-files/")) or "://" in path) and not os.path.isfile(path):  # noqa: PTH113
        path, _, query = path.removeprefix("file://").partition("?")
        return unquote(query[2:] if query.startswith("d=") else path)
    return os.path.expanduser(path) if path[:1] == "~" else path  # noqa: PTH111


def _key(path: str, depth: int, lenient: bool) -> str:
    """Return a path's last components, without the extension and whatever else differs between copies of a name."""
    parts = names.casefold(_without_suffix(path)).split("/")
    *folders, stem = ([part for part in parts if part != "."] if "." in parts else parts)[-depth:] or [""]
    if lenient:
        stem = re.sub(r"[^-\w.]", "", _UPLOAD_PREFIX.sub("", stem).replace(" ", "_"))
    # A spreadsheet turns the id 007 into 7 or 7.0.
    return "/".join([*folders, number[1] if (number := _NUMBER.fullmatch(stem)) else stem])


def _same_name(path: str, file: str | None) -> bool:
    first, second = (unicodedata.normalize("NFC", _without_suffix(x)).rpartition("/")[2] for x in (path, file or ""))
    return first == second


def _without_suffix(path: str) -> str:
    return path[: path.rfind(".")] if names.is_image(path) else path


def _folder(file: str) -> str:
    return file[: file.rfind("/") + 1]


def _folder_merit(folder: str, set_name: str) -> tuple[int, bool]:
    """Return how well a folder's path suits a set (1 if it names it, -1 if another), and whether it says "images"."""
    sets = set(map(names.set_of, folder.split("/"))) - {None}
    words = set(re.findall("[a-z]+", folder.lower()))
    return 1 if set_name in sets else -bool(sets), not _IMAGE_WORDS.isdisjoint(words)
