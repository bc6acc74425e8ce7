"""Builds the C++ kernels on first use, and calls them.

They include no torch headers, so a build takes seconds and works with every torch version.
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
from ctypes import c_int64, c_void_p
from pathlib import Path

import platformdirs
import torch
from torch import Tensor

from treadle.engine import hardware

log = logging.getLogger("treadle")

_SOURCES = Path(__file__).with_name("cpp")
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing"]
_FLAGS += [f"-mavx512{extension}" for extension in ("f", "bw", "dq", "vl", "bf16")]


def _fields(ctype: type, names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, ctype) for name in names.split())


# These three mirror the structs of the same names in cpp/images.h and cpp/epilogue.h.
class Images(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data scale shift") + _fields(c_int64, "count height width channels")


class Window(ctypes.Structure):
    _fields_ = _fields(c_int64, "height width stride top left out_height out_width")


class GradientEpilogue(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "out residual_grad"), ("relu_input", Images), *_fields(c_void_p, "bn_input bn_mean"))


@functools.cache
def available() -> bool:
    """Return whether the kernels suit this CPU and can be built. On a CPU with AMX, oneDNN is much faster."""
    if sys.platform != "linux" or not hardware.has_avx512_bf16() or hardware.has_amx():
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
    """Call a C++ kernel. Each takes torch's thread count last, and returns false if it ran out of memory."""
    kernel = getattr(_library(), name)
    kernel.restype = ctypes.c_bool
    if not kernel(*map(_to_ctypes, (*arguments, torch.get_num_threads()))):
        raise MemoryError(f"not enough memory for the scratch space of {name}")


def _to_ctypes(value: Tensor | ctypes.Structure | int | float | None) -> object:
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if isinstance(value, int):
        return c_int64(value)
    return ctypes.c_float(value) if isinstance(value, float) else c_void_p(address(value))


@functools.cache
def _library() -> ctypes.CDLL:
    command = [os.environ.get("CXX", "g++"), *_FLAGS]
    settings = repr([command, platform.libc_ver()]).encode()
    digest = hashlib.sha256(settings + b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir())))
    built = platformdirs.user_cache_path("treadle") / "kernels" / f"{digest.hexdigest()[:32]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may build at once, and none may load a partly written file.
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            temporary = Path(folder) / built.name
            subprocess.run([*command, _SOURCES / "library.cpp", "-o", temporary], check=True, capture_output=True)
            temporary.replace(built)
    return ctypes.CDLL(str(built))
