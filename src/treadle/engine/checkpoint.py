"""The checkpoint format: a folder with a JSON index and a safetensors file, and no pickle.

A sharded run adds a subfolder, in which each process writes its parts of the large tensors. The index names the tensor
file and that subfolder, and is replaced last. So a folder always holds one whole checkpoint, even if it is being
overwritten when the power fails.
"""

import hashlib
import json
import math
import secrets
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from treadle import files
from treadle.engine.core import Tensors, pytree
from treadle.engine.distributed import SINGLE_PROCESS, Group, Shards, is_dtensor, unsharded
from treadle.engine.sharding import storage
from treadle.errors import InputError

FORMAT_VERSION = 2
"""Version 2 added the shards. A checkpoint without any is still written as version 1."""
INDEX = "checkpoint.json"


class DamagedCheckpoint(InputError):
    pass


@dataclass(frozen=True)
class _Sharded:
    """A tensor that is still in the folder of shards."""

    folder: Path
    key: str
    shape: list[int]
    dtype: torch.dtype


def write(folder: Path, content: dict[str, Any]) -> None:
    """Write nested dicts, lists and tuples of tensors and plain values."""
    tensors: Tensors = {}
    _write(folder, _encode(content, "", tensors), tensors, {})


def write_sharded(folder: Path, content: dict[str, Any], group: Group) -> None:
    """Like `write`, for all of `group` to call. Each writes its parts of the DTensors, and rank 0 writes the rest."""
    tensors: Tensors = {}
    encoded = _encode(content, "", tensors)
    split = {key: tensors.pop(key) for key in list(tensors) if is_dtensor(tensors[key])}
    path = group.from_rank_zero(lambda: folder.absolute() / f"shards-{secrets.token_hex(8)}")
    try:
        shards = {"shards": {"folder": path.name, "sha256": storage.write(path, split, group)}} if split else {}
        group.from_rank_zero(lambda: _write(folder, encoded, tensors, shards))
    except Exception:
        # Free the disk, which may be full, unless the error came after the index had been replaced.
        if group.rank == 0 and not ((folder / INDEX).is_file() and path.name.encode() in (folder / INDEX).read_bytes()):
            shutil.rmtree(path, ignore_errors=True)
        raise


def read(folder: Path, part: str | None = None) -> Any:
    """Return the content, or only its entry `part`, with every tensor whole."""
    content = _read(folder)
    return _with_shards(content if part is None else content[part], None)


def read_sharded(folder: Path, shards: Shards) -> dict[str, Any]:
    """Like `read`, for all of the group to call. A tensor that was saved in parts comes back as a DTensor."""
    return _with_shards(shards.group.from_rank_zero(lambda: _read(folder)), shards)


def _write(folder: Path, encoded: Any, tensors: Tensors, shards: dict[str, Any]) -> None:
    options: dict[str, Any] = {"memory_format": torch.contiguous_format, "copy": True}
    data = safetensors.torch.save({key: x.detach().to_dense().to("cpu", **options) for key, x in tensors.items()})
    digest = hashlib.sha256(data).hexdigest()
    name = _tensor_file(digest)
    folder.mkdir(parents=True, exist_ok=True)
    files.write_bytes(folder / name, data)
    index = {"format_version": 2 if shards else 1, "sha256": digest, **shards, "content_sha256": _digest(encoded)}
    files.write_text(folder / INDEX, json.dumps(index | {"content": encoded}, indent=1))
    for old in folder.glob(_tensor_file("?" * 16)):
        if old.name != name:
            old.unlink()
    for old in folder.glob("shards-" + "[0-9a-f]" * 16):
        if not shards or old.name != shards["shards"]["folder"]:
            shutil.rmtree(old)


def _read(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} is not a checkpoint: it has no {INDEX}")
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{folder} has format version {index['format_version']}, but this treadle reads up to version "
                f"{FORMAT_VERSION}; upgrade treadle"
            )
        data = (folder / _tensor_file(index["sha256"])).read_bytes()
        if hashlib.sha256(data).hexdigest() != index["sha256"]:
            raise DamagedCheckpoint(f"{folder} is damaged: its tensors do not match their checksum")
        if _digest(index["content"]) != index["content_sha256"]:
            raise DamagedCheckpoint(f"{folder} is damaged: its index does not match its checksum")
        shards = folder.absolute()
        if index["format_version"] > 1:
            shards /= Path(index["shards"]["folder"]).name
            if {path.name: storage.digest(path) for path in shards.glob("*.safetensors")} != index["shards"]["sha256"]:
                raise DamagedCheckpoint(f"{folder} is damaged: its shards do not match their checksums")
        return _decode(index["content"], safetensors.torch.load(data), shards)
    except InputError:
        raise
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{folder} is damaged: {type(error).__name__}: {error}") from error


def _with_shards(content: Any, shards: Shards | None) -> Any:
    if not (stored := [leaf for leaf in pytree.tree_leaves(content) if isinstance(leaf, _Sharded)]):
        return content
    tensors = {x.key: shards.empty(x.shape, x.dtype) if shards else torch.empty(x.shape, dtype=x.dtype) for x in stored}
    storage.read(stored[0].folder, tensors, shards.group if shards else SINGLE_PROCESS)
    return pytree.tree_map_only(_Sharded, lambda leaf: tensors[leaf.key], content)


def _digest(encoded: Any) -> str:
    return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()


def _tensor_file(digest: str) -> str:
    return f"tensors-{digest[:16]}.safetensors"


def _encode(value: Any, path: str, tensors: Tensors) -> Any:
    """Return `value` as JSON, with its tensors put in `tensors`. A type that JSON lacks gets a tag, like "$tuple"."""

    def child(key: object, item: Any) -> Any:
        return _encode(item, f"{path}/{key}".lstrip("/"), tensors)

    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        if is_dtensor(value) and value.placements[0].is_shard():  # type: ignore[attr-defined]
            tensors[path] = value
            return {"$shards": path, "shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        tensors[path] = unsharded(value)
        return {"$tensor": path}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        items = [child(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, dict):
        counter = isinstance(value, Counter)
        if not counter and all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: child(key, item) for key, item in value.items()}
        pairs = [[child("key", key), child(key, item)] for key, item in value.items()]
        return {"$counter" if counter else "$dict": pairs}
    raise TypeError(f"{path} is a {type(value).__name__}, which a checkpoint cannot hold")


def _decode(value: Any, tensors: Tensors, shards: Path) -> Any:
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$shards": name, "shape": shape, "dtype": dtype}:
            return _Sharded(shards, name, shape, getattr(torch, dtype))
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(_decode(items, tensors, shards))
        case {"$dict": pairs}:
            return dict(_decode(pairs, tensors, shards))
        case {"$counter": pairs}:
            return Counter(dict(_decode(pairs, tensors, shards)))
        case dict():
            return {key: _decode(item, tensors, shards) for key, item in value.items()}
        case list():
            return [_decode(item, tensors, shards) for item in value]
    return value
