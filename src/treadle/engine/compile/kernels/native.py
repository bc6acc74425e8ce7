"""Finds the library of C++ kernels that suits this CPU and a shape, and calls it."""

import ctypes
import functools
import logging
import subprocess
from ctypes import c_int64, c_void_p

import platformdirs
import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile.kernels import build

log = logging.getLogger("treadle")


def _fields(ctype: type, names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, ctype) for name in names.split())


# These mirror the structs of the same names in cpp/.
class Images(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data scale shift") + _fields(c_int64, "count height width channels activation")


class Window(ctypes.Structure):
    _fields_ = _fields(c_int64, "height width stride top left out_height out_width taps_last")


class GradientEpilogue(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "out residual_grad"),
        ("activation_input", Images),
        *_fields(c_void_p, "bn_input bn_mean"),
    )


class Linear(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x norm_weight norm_bias weights bias scale residual result"),
        *_fields(c_int64, "rows inputs outputs x_is_float int16 activation"),
    )


class Heads(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(c_int64, "sample_stride head_stride token_stride")


class Attention(ctypes.Structure):
    _fields_ = (
        *_fields(Heads, "query key value output"),
        *_fields(c_void_p, "logsumexp"),
        *_fields(c_int64, "samples heads queries keys channels"),
    )


@functools.cache
def usable_targets() -> list[build.Target]:
    """Return the targets that this CPU can run, widest first. `ATEN_CPU_CAPABILITY` limits them as it does torch."""
    capability = torch.backends.cpu.get_cpu_capability()
    usable = {"neon", *{"AVX2": ["avx2"], "AVX512": ["avx2", "avx512"]}.get(capability, [])}
    if "avx512" in usable and hardware.has_avx512_bf16():
        usable |= {"avx512_bf16", "amx_bf16"} if hardware.enable_amx() else {"avx512_bf16"}
    return [target for target in build.targets_for_this_machine() if target.instructions in usable]


@functools.cache
def target_for(dtype: torch.dtype, *channels: int) -> build.Target | None:
    """Return the widest target that takes this dtype and these channel counts, and whose library can be loaded."""
    for target in usable_targets():
        if dtype in dtypes_of(target) and not any(count % target.lanes for count in channels) and _library(target):
            return target
    return None


def dtypes_of(target: build.Target) -> list[torch.dtype]:
    """Return the dtype of a library's images, and then int16 if its linear layers can multiply that."""
    has_int16 = {"avx2": True, "avx512": hardware.has_avx512_vnni()}.get(target.instructions)
    return [torch.bfloat16] if target.bf16 else [torch.float32, torch.int16] if has_int16 else [torch.float32]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def call(target: build.Target | None, name: str, *arguments: Tensor | ctypes.Structure | int | float | None) -> None:
    """Call a C++ kernel. Each takes torch's thread count last, and returns false if it ran out of memory."""
    if target is None:
        raise NotImplementedError(f"{name} has no kernel for this dtype and these channel counts on this CPU")
    kernel = getattr(_library(target), name)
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
def _library(target: build.Target) -> ctypes.CDLL | None:
    """Load the library that came with the package, or else one from the user's cache, built first if need be."""
    cache, name = platformdirs.user_cache_path("treadle") / "kernels", target.file_name()
    for folder in (build.PREBUILT, cache, None):
        try:
            if folder is None:
                return ctypes.CDLL(str(build.build(target, cache)))
            if build.is_intact(folder / name):
                return ctypes.CDLL(str(folder / name))
        except (OSError, subprocess.CalledProcessError) as error:
            log.debug("treadle's %s kernels cannot be used: %s", target.name, getattr(error, "stderr", error))
    return None
