"""The checkpoint format: a folder with a JSON index and a safetensors file, and no pickle.

The index names the tensor file and is replaced last. So a folder always holds one whole checkpoint, even
if it is being overwritten when the power fails.
"""

import hashlib
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from treadle import files
from treadle.engine.core import Tensors
from treadle.errors import InputError

FORMAT_VERSION = 1
INDEX = "checkpoint.json"


class DamagedCheckpoint(InputError):
    pass


def write(folder: Path, content: dict[str, Any]) -> None:
    """Write nested dicts, lists and tuples of tensors and plain values."""
    tensors: Tensors = {}
    encoded = _encode(content, "", tensors)
    data = safetensors.torch.save(tensors)
    digest = hashlib.sha256(data).hexdigest()
    name = _tensor_file(digest)
    folder.mkdir(parents=True, exist_ok=True)
    files.write_bytes(folder / name, data)
    index = {"format_version": FORMAT_VERSION, "sha256": digest, "content_sha256": _digest(encoded), "content": encoded}
    files.write_text(folder / INDEX, json.dumps(index, indent=1))
    for old in folder.glob(_tensor_file("?" * 16)):
        if old.name != name:
            old.unlink()


def read(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} is not a checkpoint: it has no {INDEX}")
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {index['format_version']}, but this treadle reads version "
                f"{FORMAT_VERSION}; upgrade treadle"
            )
        data = (folder / _tensor_file(index["sha256"])).read_bytes()
        if hashlib.sha256(data).hexdigest() != index["sha256"]:
            raise DamagedCheckpoint(f"{folder} is damaged: its tensors do not match their checksum")
        if _digest(index["content"]) != index["content_sha256"]:
            raise DamagedCheckpoint(f"{folder} is damaged: its index does not match its checksum")
        return _decode(index["content"], safetensors.torch.load(data))
    except InputError:
        raise
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{folder} is damaged: {type(error).__name__}: {error}") from error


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
        tensors[path] = value.detach().to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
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


def _decode(value: Any, tensors: Tensors) -> Any:
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(_decode(items, tensors))
        case {"$dict": pairs}:
            return dict(_decode(pairs, tensors))
        case {"$counter": pairs}:
            return Counter(dict(_decode(pairs, tensors)))
        case dict():
            return {key: _decode(item, tensors) for key, item in value.items()}
        case list():
            return [_decode(item, tensors) for item in value]
    return value
