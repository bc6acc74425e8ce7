"""Unpacks a zip or tar archive into treadle's cache. Only plain files are written, all inside one folder."""

import logging
import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import filelock
from xxhash import xxh3_64

from treadle import files
from treadle.errors import InputError
from treadle.vision.data import cache, copies, listing, names

SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar")
MAX_RATIO = 100
MIN_LIMIT = 1 << 30
"""A file may unpack to `MAX_RATIO` times its own size, or to this many bytes if that is more."""
_BLOCK = 4096
"""The least that a member counts for, which limits their number too."""
_MAX_DEPTH = 64
_CHUNK = 1 << 20
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)


class _Member(NamedTuple):
    name: str
    open: Callable[[], IO[bytes] | None] | None
    link: str | None = None
    """For a link, its target, relative to the archive's top."""


class Budget:
    """Counts the bytes that `source` unpacks to, before they are written into `folder`."""

    def __init__(self, source: Path, folder: Path) -> None:
        self._source, self._free, self._spent = source, shutil.disk_usage(folder).free, 0
        self._limit = max(MAX_RATIO * source.stat().st_size, MIN_LIMIT)

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise InputError(
                f"{self._source} unpacks to more than its limit of {self._limit >> 20:,} MiB ({MAX_RATIO} times its "
                f"size, or {MIN_LIMIT >> 20:,} MiB); if you trust it, unpack it yourself"
            )
        if self._spent > self._free:
            raise InputError(
                f"{self._source} unpacks to more than the {self._free >> 20:,} MiB that are free in {cache.folder()}; "
                "make room, or move the cache with XDG_CACHE_HOME"
            )


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def unpacked(archive: Path) -> Path:
    """Return the folder with the archive's content. Zip files near its top are unpacked too, as Kaggle nests them."""

    def fill(folder: Path) -> None:
        logging.getLogger("treadle").warning("unpacking %s into %s", archive, folder.parent)
        _extract(archive, folder, budget := Budget(archive, folder), str(archive))
        for parent in (folder, *listing.subfolders(folder)):
            for inner in listing.files_in(parent, lambda name: name.lower().endswith(".zip")):
                if not (target := inner.with_suffix("")).exists():
                    _extract(inner, target, budget, f"{inner.name} in {archive}")
                    inner.unlink()
                    _hoist(target)

    return cached(archive, fill)


def cached(source: Path, fill: Callable[[Path], None], variant: str = "") -> Path:
    """Return a folder in the cache that `fill` has filled from `source`. It is reused until that file changes."""
    status = source.stat()
    prefix = f"{source.name[:40]}-{xxh3_64(os.fsencode(f'{source.absolute()} {variant}')).hexdigest()}-"
    version = xxh3_64(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()).hexdigest()[:8]
    copies.use(folder := copies.folder(copies.UNPACKED) / (prefix + version), replaces=prefix)
    if not folder.is_dir():
        partial_folder = folder.with_name(files.PARTIAL_PREFIX + folder.name)
        with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.is_dir():  # Another process may have filled it meanwhile.
                shutil.rmtree(partial_folder, ignore_errors=True)
                partial_folder.mkdir()
                try:
                    fill(partial_folder)
                    partial_folder.rename(folder)
                finally:
                    shutil.rmtree(partial_folder, ignore_errors=True)
    return folder


def _extract(archive: Path, folder: Path, budget: Budget, title: str) -> None:
    links: dict[Path, str] = {}
    folder.mkdir(exist_ok=True)
    try:
        for member in (_zip_members if archive.suffix.lower() == ".zip" else _tar_members)(archive, budget):
            if (parts := _parts(member.name)) is None:
                raise InputError(f"{title} has the member {member.name}, which would land outside its folder")
            if len(parts) > _MAX_DEPTH:
                raise InputError(f"{title} has folders nested more than {_MAX_DEPTH} deep")
            if not (parts and all(map(names.is_visible, parts))):
                continue
            (path := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
            if member.link is not None:
                links[path] = member.link
            elif content := member.open and member.open():
                with content, path.open("xb") as file:
                    shutil.copyfileobj(content, file, _CHUNK)
        # No symlink is ever made, so no later path can lead through one. A link to a file becomes a hard link.
        for path, link in links.items():
            if not ((parts := _parts(link)) and (target := folder.joinpath(*parts)).is_file()):
                name = path.relative_to(folder)
                raise InputError(f"{title} has the link {name}, which leads to no file inside it; unpack it yourself")
            path.hardlink_to(target)
    except InputError:
        raise
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"{title} has two members named {Path(error.filename).name}; unpack it yourself") from None
    except RuntimeError as error:  # zipfile raises this for a password or an unknown compression method.
        cause = "it needs a password" if "password" in str(error) else error
        raise InputError(f"{title} cannot be unpacked: {cause}; unpack it yourself") from None
    except _DAMAGED as error:
        if getattr(error, "errno", None) in files.NO_SPACE or isinstance(error, PermissionError):
            raise
        raise InputError(f"{title} is damaged, cut short or not an archive: {' '.join(str(error).split())}") from None


def _parts(name: str) -> list[str] | None:
    """Return the components of a member's name, or None if it is absolute, names a drive or climbs with `..`."""
    parts = re.split(r"[/\\]", name)
    if re.match(r"[/\\]|[A-Za-z]:[/\\]", name) or ".." in parts or any(os.path.splitdrive(part)[0] for part in parts):
        return None
    return [part for part in parts if part not in ("", ".")]


def _zip_members(path: Path, budget: Budget) -> Iterator[_Member]:
    try:  # macOS and Linux write UTF-8 names without setting the flag that says so.
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(path)
    with archive:
        # zipfile never returns more of a member than its declared size.
        budget.spend(sum(max(info.file_size, _BLOCK) for info in archive.infolist()))
        for info in archive.infolist():
            if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < _BLOCK:
                yield _Member(info.filename, None, _link_target(info.filename, os.fsdecode(archive.read(info))))
            elif not info.filename.endswith(("/", "\\")):
                yield _Member(info.filename, partial(archive.open, info))


def _tar_members(path: Path, budget: Budget) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            budget.spend(max(info.size, _BLOCK))
            if info.issym() or info.islnk():
                yield _Member(info.name, None, _link_target(info.name if info.issym() else "", info.linkname))
            elif info.isfile():
                yield _Member(info.name, partial(archive.extractfile, info))
        # tarfile takes a damaged header for the end, and only reading to the real end verifies gzip's checksum.
        assert archive.fileobj
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it ends early")
        while rest := archive.fileobj.read(_CHUNK):
            budget.spend(len(rest))
            if rest.strip(b"\0"):
                raise tarfile.ReadError(f"there is no header at byte {archive.offset}")


def _link_target(name: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), link))


def _hoist(folder: Path) -> None:
    """Turn `train/train/` into `train/`, as if train.zip had been unpacked in place."""
    if [path.name for path in folder.iterdir()] == [folder.name] and (folder / folder.name).is_dir():
        outer = folder.rename(folder.with_name(files.PARTIAL_PREFIX + folder.name))
        (outer / folder.name).rename(folder)
        outer.rmdir()
