"""Lists a dataset's folders and files, skipping hidden files, run directories and symlinks to ancestor folders."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from treadle.vision.data import names

LinkCheck = Callable[[str, Path], None]
_NEW_RUN_FILES = {".lock", "config.yaml", "split.csv"}
"""The files in a run directory before it has logged any metrics."""


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        folders = [entry for entry in entries if _is_folder(entry) and names.is_visible(entry.name)]
    parent = [real_path(folder)] if folders else []
    paths = (Path(entry) for entry in folders if not (entry.is_symlink() and _is_ancestor(real_path(entry), parent)))
    return sorted(path for path in paths if not _is_run_or_runs_folder(path))


def files_in(folder: Path, name_filter: Callable[[str], object]) -> list[Path]:
    """Return the visible files whose names pass `name_filter`. It runs before `stat`, because a folder may be huge."""
    paths = (folder / name for name in os.listdir(folder) if name_filter(name) and names.is_visible(name))  # noqa: PTH208
    return sorted(path for path in paths if path.is_file())


def walk(folder: Path, check_link: LinkCheck | None = None) -> Iterator[str]:
    """Yield file paths recursively. `check_link(link, target)` is called before a symlink to a folder is followed."""

    def files(path: str, ancestors: list[Path]) -> Iterator[str]:
        with os.scandir(path) as entries:
            visible = [entry for entry in entries if names.is_visible(entry.name)]
        for entry in visible:
            if not _is_folder(entry):
                yield entry.path
            elif not entry.is_symlink():
                yield from files(entry.path, [*ancestors, ancestors[-1] / entry.name])
            elif not _is_ancestor(target := real_path(entry), ancestors):
                if check_link:
                    check_link(entry.path, target)
                yield from files(entry.path, [*ancestors, target])

    # Links to ancestors are skipped. `folder` may be a symlink, so count the two folders above that link as well.
    return files(str(folder), [*map(real_path, folder.absolute().parents[:2]), real_path(folder)])


def images_under(folder: Path) -> Iterator[str]:
    """Yield the images at any depth, passing over the subfolders that cannot be read."""
    yield from map(str, files_in(folder, names.is_image))
    for child in subfolders(folder):
        with suppress(PermissionError):
            yield from filter(names.is_image, walk(child))


def has_images(folder: Path) -> bool:
    with suppress(OSError):  # An unreadable folder counts as empty, because the run may not need it.
        return any(map(names.is_image, walk(folder)))
    return False


def real_path(path: os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))


def is_run(folder: Path) -> bool:
    """Whether `folder` is a run directory. Training from inside a dataset's folder creates one among the classes."""
    if (folder / "metrics.jsonl").exists():
        return True
    if not (present := {name for name in _NEW_RUN_FILES if (folder / name).exists()}):
        return False
    if "config.yaml" in present and len(present) > 1:
        return not has_images(folder)
    return all(path.name in present for path in folder.iterdir())


def _is_run_or_runs_folder(folder: Path) -> bool:
    if is_run(folder):
        return True
    return folder.name == "runs" and any(is_run(path) for path in folder.glob("*/") if path.is_dir())


def _is_ancestor(target: Path, ancestors: list[Path]) -> bool:
    return any(folder.is_relative_to(target) for folder in ancestors)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symlink loop. It is listed as a file, and later reported as unreadable.
        return False
