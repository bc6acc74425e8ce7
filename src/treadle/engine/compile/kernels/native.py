"""Builds the C++ kernels on first use, and calls them.

They include nothing of torch's, so one build takes seconds and serves every version of it.
"""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
import torch
from torch import Tensor

log = logging.getLogger("treadle")

_SOURCES = Path(__file__).with_name("cpp")
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing"]
_FLAGS += [f"-mavx512{extension}" for extension in ("f", "bw", "dq", "vl", "bf16")]


class Images(ctypes.Structure):
    """As in cpp/windows.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "gain", "offset")),
        *((name, ctypes.c_int64) for name in ("count", "height", "width", "channels")),
    )


class Window(ctypes.Structure):
    """As in cpp/windows.h."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("height", "width", "stride", "top", "left", "down", "across"))


class FinishGradient(ctypes.Structure):
    """As in cpp/finish.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("result", "addend")),
        ("gate", Images),
        *((name, ctypes.c_void_p) for name in ("normed", "mean")),
    )


@functools.cache
def available() -> bool:
    """Whether the kernels suit this machine, and can be built. With AMX, oneDNN has far faster instructions."""
    if sys.platform != "linux" or not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    try:
        _library()
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug("treadle's own kernels cannot be built: %s", getattr(error, "stderr", error))
        return False
    return True


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def call(name: str, *arguments: Tensor | ctypes.Structure | int | float | None) -> None:
    """Run a kernel on torch's threads."""
    kernel = getattr(_library(), name)
    kernel.restype = ctypes.c_bool
    if not kernel(*map(_in_c, (*arguments, torch.get_num_threads()))):
        raise MemoryError(f"not enough memory for the scratch space of {name}")


def _in_c(value: Tensor | ctypes.Structure | int | float | None) -> object:
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_void_p(address(value))


@functools.cache
def _library() -> ctypes.CDLL:
    command = [os.environ.get("CXX", "g++"), *_FLAGS]
    recipe = repr([command, platform.libc_ver()]).encode()
    digest = hashlib.sha256(recipe + b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir())))
    built = platformdirs.user_cache_path("treadle") / "kernels" / f"{digest.hexdigest()[:32]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may build at once, and none may load half a file.
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            draft = Path(folder) / built.name
            subprocess.run([*command, _SOURCES / "library.cpp", "-o", draft], check=True, capture_output=True)
            draft.replace(built)
    return ctypes.CDLL(str(built))
