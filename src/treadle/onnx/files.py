"""Reading and writing ONNX files, with their external data."""

import glob
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, external_data_helper
from onnx.checker import ValidationError

from treadle import files
from treadle.errors import InputError

Source = str | os.PathLike[str] | bytes | ModelProto
MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's limit. A larger model keeps its tensors in external data."""


@dataclass(frozen=True)
class File:
    model: ModelProto
    """The model, with any external data loaded into it."""
    external: bool


def read(source: Source) -> File:
    model, path, name = ModelProto(), None, "the model"
    if isinstance(source, ModelProto):
        model.CopyFrom(source)
    elif isinstance(source, bytes):
        _decode(model, source, name)
    else:
        path = Path(source).expanduser()
        name = str(path)
        if not path.is_file():
            raise InputError(f"{name} is {'a folder, not an ONNX file' if path.is_dir() else 'missing'}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{name} is not an ONNX file: those have less than 2 GiB")
        _decode(model, path.read_bytes(), name)
    if not (model.HasField("graph") and model.opset_import):
        raise InputError(f"{name} is not an ONNX model, or is truncated: it has no graph or no opset")
    external = list(filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model)))
    for tensor in external:
        _read_external(tensor, path, name)
    return File(model, bool(external))


def write(file: File, path: str | os.PathLike[str]) -> None:
    """Save the model to `path` atomically. With `file.external`, this moves the tensors' data out of `file.model`.

    The data file gets a new name each time, so the old model stays valid until the new one replaces it.
    """
    path = Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} is a folder" if path.is_dir() else f"the folder {path.parent} does not exist")
    data = path.with_name(f"{path.name}.{secrets.token_hex(8)}.data")
    pattern = f"{glob.escape(path.name)}.{'[0-9a-f]' * 16}.data"
    old_data = [old for old in path.parent.glob(pattern) if _refers_to(path, old)]
    size = path.stat().st_size if old_data else 0
    try:
        with files.atomic_write(path) as temporary:
            if file.external:
                onnx.convert_model_to_external_data(file.model, location=data.name, convert_attribute=True)
                onnx.write_external_data_tensors(file.model, str(path.parent))
            temporary.write_bytes(file.model.SerializeToString())
            if data.exists():
                shutil.copymode(path if path.exists() else temporary, data)
                files.fsync(data)
    except Exception:
        data.unlink(missing_ok=True)
        raise
    for old in old_data:
        # Keep the old data file if another model, such as a copy of the best checkpoint, still refers to it.
        others = (x for x in path.parent.iterdir() if x.is_file() and (x.suffix == ".onnx" or x.stat().st_size == size))
        if not any(_refers_to(other, old) for other in others):
            old.unlink()


def _refers_to(model: Path, data: Path) -> bool:
    return os.access(model, os.R_OK) and os.fsencode(data.name) in model.read_bytes()


def _decode(model: ModelProto, data: bytes, name: str) -> None:
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        if data.startswith(b"version https://git-lfs"):
            raise InputError(f"{name} is a Git LFS pointer, not an ONNX file; run `git lfs pull`") from error
        raise InputError(f"{name} is not an ONNX file, or is truncated") from error


def _read_external(tensor: onnx.TensorProto, path: Path | None, name: str) -> None:
    entries = [entry for entry in tensor.external_data if entry.key == "location"]
    if len(entries) != 1 or not isinstance(entries[0].value, str) or "\0" in entries[0].value:
        raise InputError(f"{name} is damaged: the external tensor {tensor.name!r} has no usable location")
    where = f"{name} keeps the tensor {tensor.name!r} in {entries[0].value!r}"
    if path is None:
        raise InputError(f"{where}; load it from its path, so that this file can be found")
    # In the Hugging Face cache, the model and its data are both symlinks into the same blobs folder.
    data = files.absolute(path.parent / entries[0].value)
    folders = files.absolute(path.parent), files.absolute(path).parent
    if not any(map(data.is_relative_to, folders)):
        raise InputError(f"{where}, which leads out of the model's folder; put the file itself beside the model")
    if not os.path.isfile(data):  # noqa: PTH113  # Path.is_file raises if the name is too long.
        raise InputError(f"{where}, which is missing from {folders[0]}")
    entries[0].value = data.name
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(data.parent))
    except (TypeError, ValidationError, ValueError) as error:
        raise InputError(f"{where}, which cannot be read: {error}") from error
