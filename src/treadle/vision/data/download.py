"""Fetches the known datasets."""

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
from treadle.vision.data.catalog import Known

MIRROR = "TREADLE_DATASET_MIRROR"
UNFINISHED = ".downloading"
"""Marks a folder that may lack some of its files."""


def fetch(known: Known, folder: Path) -> None:
    """Put the dataset's files into `folder`, keeping those that are there. A file appears whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    base = f"{os.environ[MIRROR].rstrip('/')}/{known.folder}" if os.environ.get(MIRROR) else known.url
    with filelock.FileLock(folder / ".lock"):
        (folder / UNFINISHED).touch()
        for name, checksum in known.files.items():
            path = folder / name
            if not (path.exists() and _sha256(path) == checksum):
                _download(f"{base}/{name}", path, checksum)
            if name.endswith(".tar.gz"):
                _unpack(path)
        (folder / UNFINISHED).unlink()


def _download(url: str, path: Path, checksum: str) -> None:
    logging.getLogger("treadle").warning("downloading %s to %s", url, path.parent)
    with files.replacing(path) as scratch:
        try:
            with urllib.request.urlopen(url, timeout=60) as response, scratch.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (URLError, HTTPException, ConnectionError, TimeoutError, ValueError) as error:
            raise ConnectionError(f"{url} cannot be fetched ({error}); put a copy in {path.parent}") from None
        if _sha256(scratch) != checksum:
            raise ConnectionError(f"{url} does not match its checksum; try again, or put a good copy in {path.parent}")


def _unpack(path: Path) -> None:
    with tarfile.open(path) as archive:
        for member in archive:
            if content := member.isfile() and archive.extractfile(member):
                with files.replacing(path.with_name(Path(member.name).name)) as scratch:
                    scratch.write_bytes(content.read())


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
