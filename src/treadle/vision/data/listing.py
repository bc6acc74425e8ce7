"""Lists the folders and files of a dataset, without hidden files, run directories and links that lead back up."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from treadle.vision.data import names

_FIRST_FILES = {".lock", "config.yaml", "split.csv"}
"""What a run directory holds before it has metrics."""


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        found = [entry for entry in entries if _is_folder(entry) and names.is_visible(entry.name)]
    here = [real(folder)] if found else []
    paths = (Path(entry) for entry in found if not (entry.is_symlink() and _leads_up(real(entry), here)))
    return sorted(path for path in paths if not _holds_runs(path))


def files_in(folder: Path, wanted: Callable[[str], object]) -> list[Path]:
    """Return the files whose names are wanted. There may be a million others."""
    found = (folder / name for name in os.listdir(folder) if wanted(name) and names.is_visible(name))  # noqa: PTH208
    return sorted(path for path in found if path.is_file())


def walk(folder: Path, check_link: Callable[[str, Path], None] | None = None) -> Iterator[str]:
    """Yield the files at any depth. `check_link` gets each link to a folder, and its target, before it is followed."""

    def files(path: str, above: list[Path]) -> Iterator[str]:
        with os.scandir(path) as entries:
            visible = [entry for entry in entries if names.is_visible(entry.name)]
        for entry in visible:
            if not _is_folder(entry):
                yield entry.path
            elif not entry.is_symlink():
                yield from files(entry.path, [*above, above[-1] / entry.name])
            elif not _leads_up(target := real(entry), above):
                if check_link:
                    check_link(entry.path, target)
                yield from files(entry.path, [*above, target])

    # If the folder is itself behind a link, the way to it counts as above it too.
    return files(str(folder), [*map(real, folder.absolute().parents[:2]), real(folder)])


def has_images(folder: Path) -> bool:
    with suppress(OSError):  # A folder that is not used need not be readable.
        return any(map(names.is_image, walk(folder)))
    return False


def real(path: os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))


def is_run(folder: Path) -> bool:
    """Training from inside a dataset's folder leaves its results there."""
    if (folder / "metrics.jsonl").exists():
        return True
    if not (first := {name for name in _FIRST_FILES if (folder / name).exists()}):
        return False
    if "config.yaml" in first and len(first) > 1:
        return not has_images(folder)
    return all(path.name in first for path in folder.iterdir())


def _holds_runs(folder: Path) -> bool:
    if is_run(folder):
        return True
    return folder.name == "runs" and any(is_run(path) for path in folder.glob("*/") if path.is_dir())


def _leads_up(target: Path, above: list[Path]) -> bool:
    return any(folder.is_relative_to(target) for folder in above)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself, which is then a file that cannot be read.
        return False
