"""The device, the CPU's features, the dtypes of a precision, and the allocator setting."""

import ctypes
import functools
import logging
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from treadle.engine.plan import PRECISIONS
from treadle.errors import InputError

DEVICE_VARIABLE = "TREADLE_DEVICE"
_WITHOUT_FLOAT64 = {"mps"}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Dtypes(NamedTuple):
    compute: torch.dtype
    weights: torch.dtype
    data: torch.dtype
    """The dtype of the data, the outputs and the loss, which is never narrower than float32."""


def dtypes(precision: str) -> Dtypes:
    compute, weights = (getattr(torch, name) for name in PRECISIONS[precision])
    return Dtypes(compute, weights, torch.promote_types(weights, torch.float32))


def default_device() -> torch.device:
    """Return the device that `TREADLE_DEVICE` names, or else this process's GPU, or the CPU if there is none.

    Under torchrun that is CUDA's GPU number `LOCAL_RANK`. Apple's GPU has no collectives, so it serves one process.
    """
    kind = os.environ.get(DEVICE_VARIABLE)
    if not kind:
        has_mps = torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", "1")) == 1
        kind = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    elif not _is_available(kind):
        raise InputError(f"{DEVICE_VARIABLE}={kind} is not a device that torch finds here; unset it, or use cpu")
    if kind == "cuda":
        rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        return torch.device("cuda", rank % torch.cuda.device_count())
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, 0)


def _is_available(kind: str) -> bool:
    try:
        return ":" not in kind and torch.get_device_module(kind).is_available()
    except RuntimeError:
        return False


def device_for(precision: str, requested: torch.device | str | None = None) -> torch.device:
    """Return the `requested` device, or else the default one. The CPU replaces a default that lacks `precision`."""
    device = default_device() if requested is None else torch.device(requested)
    if dtypes(precision).compute.itemsize <= widest_float(device).itemsize:
        return device
    if requested is not None:
        raise InputError(f"the device {device} has no float64; use precision='32.32', or device='cpu'")
    return torch.device("cpu")


def widest_float(device: torch.device) -> torch.dtype:
    """Return the dtype for counts and sums that should not round: float64, if the device has it."""
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def has_avx512_bf16() -> bool:
    return _private_check(torch.cpu, "_is_avx512_bf16_supported")


def has_avx512_vnni() -> bool:
    return _private_check(torch.cpu, "_is_vnni_supported")


def has_amx() -> bool:
    return _private_check(torch.cpu, "_is_amx_tile_supported")


def enable_amx() -> bool:
    """Ask the operating system to let this process use AMX's registers, and return whether it may."""
    return has_amx() and _private_check(torch.cpu, "_init_amx")


@functools.cache
def is_amd() -> bool:
    if sys.platform != "linux":
        return False
    with Path("/proc/cpuinfo").open(encoding="utf-8") as info:
        return "AuthenticAMD" in info.read(1024)


def _private_check(namespace: object, name: str) -> bool:
    """Call a private CPU-feature test, as torch 2.11 has no public one. Return False if this torch lacks the test."""
    return getattr(namespace, name, bool)()


def fastest_precision(device: torch.device) -> str:
    """Return "bf16.32" where the hardware has bfloat16 arithmetic. Emulating it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and (has_avx512_bf16() or has_amx())
    return "bf16.32" if native else "32.32"


@functools.cache
def warn_if_slow(compute: torch.dtype, device: torch.device) -> None:
    """Warn once if `compute` is float16 and the device is a CPU that has to emulate it."""
    # Only oneDNN can tell, and torch's wheels for Apple silicon, which has float16 arithmetic, are built without it.
    can_tell = compute == torch.float16 and device.type == "cpu" and torch.backends.mkldnn.is_available()
    if can_tell and not _private_check(torch.ops.mkldnn, "_is_mkldnn_fp16_supported"):
        logging.getLogger("treadle").warning(
            "this CPU has no float16 arithmetic, so training is about 10 times slower; consider precision bf16.32"
        )


def peak_host_memory() -> int:
    """Return this process's peak resident memory, in bytes."""
    try:
        import resource
    except ImportError:  # Windows
        import psutil

        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def keep_freed_memory() -> None:
    """Stop glibc from handing freed blocks back to the kernel, for the rest of the process.

    Each step frees and allocates the same large activations, and the kernel zeroes every page that it
    gives out again. The setting is process-wide, so the engine never applies it by itself.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Have glibc hand back the free pages inside its heap, which it otherwise keeps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
