"""The files of a model's folder, as transformers and timm write it."""

import json
from pathlib import Path
from typing import Any

from treadle.errors import InputError

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or {} if the file does not exist."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def shard_names(index: Path) -> list[str]:
    weight_map = read_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(n, str) and n.endswith(".safetensors") and Path(n).name == n for n in names):
        raise InputError(f"{index} does not list safetensors files beside it")
    return sorted(set(names))


def all_files(source: Path) -> list[Path]:
    """Return every file that is read for `source`, a model folder or a safetensors file: its weights and configs."""
    folder = source if source.is_dir() else source.parent
    weights = [*weight_files(source), source / INDEX] if source.is_dir() else [source]
    return [path for path in (*weights, folder / CONFIG, folder / PREPROCESSOR) if path.is_file()]


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} has no {WEIGHTS}, and a pickle can run code; convert its weights first")
    paths = [folder / name for name in shard_names(folder / INDEX)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise InputError(f"{folder} lacks {missing[0]}, which {INDEX} lists; copy the whole folder")
    return paths
