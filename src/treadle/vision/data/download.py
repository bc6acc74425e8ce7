"""Downloads the datasets of `catalog.DATASETS`."""

import hashlib
import logging
import os
import shutil
import tarfile
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.error import URLError

import filelock

from treadle import files
from treadle.vision.data.catalog import DatasetInfo

MIRROR_VARIABLE = "TREADLE_DATASET_MIRROR"
INCOMPLETE_MARKER = ".downloading"
"""A file of this name is in a dataset's folder until its download is complete."""


def fetch(info: DatasetInfo, folder: Path) -> None:
    """Download into `folder` the files that are missing or fail their checksum. Each is written atomically."""
    folder.mkdir(parents=True, exist_ok=True)
    base = f"{os.environ[MIRROR_VARIABLE].rstrip('/')}/{info.folder}" if os.environ.get(MIRROR_VARIABLE) else info.url
    with filelock.FileLock(folder / ".lock"):
        (folder / INCOMPLETE_MARKER).touch()
        for name, checksum in info.files.items():
            path = folder / name
            if not (path.exists() and _sha256(path) == checksum):
                _download(f"{base}/{name}", path, checksum)
            if name.endswith(".tar.gz"):
                _unpack(path)
        (folder / INCOMPLETE_MARKER).unlink()


def _download(url: str, path: Path, checksum: str) -> None:
    logging.getLogger("treadle").warning("downloading %s to %s", url, path.parent)
    with files.atomic_write(path) as temporary:
        try:
            with urllib.request.urlopen(url, timeout=60) as response, temporary.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (URLError, HTTPException, ConnectionError, TimeoutError, ValueError) as error:
            raise ConnectionError(f"{url} cannot be fetched ({error}); put a copy in {path.parent}") from None
        if _sha256(temporary) != checksum:
            raise ConnectionError(f"{url} does not match its checksum; try again, or put a good copy in {path.parent}")


def _unpack(path: Path) -> None:
    with tarfile.open(path) as archive:
        for member in archive:
            if content := member.isfile() and archive.extractfile(member):
                files.write_bytes(path.with_name(Path(member.name).name), content.read())


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
