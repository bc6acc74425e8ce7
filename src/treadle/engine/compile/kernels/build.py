"""Builds the C++ kernels, once for each instruction set. They include no torch headers, so one build suits every torch.

The wheel's build hook runs this file too, so it imports only the standard library.
"""

import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("cpp")
PREBUILT = Path(__file__).with_name("lib")
"""Holds the libraries that were built when the package was."""

_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-Wno-psabi"]
_FLAGS += ["-fno-strict-aliasing", "-ffp-contract=fast"]
_AVX512 = ("-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_BF16 = (*_AVX512, "-mavx512bf16", "-DTREADLE_BF16")


class Target(NamedTuple):
    machine: str
    instructions: str
    lanes: int
    """The floats in a vector. A kernel's channel counts must be multiples of this."""
    flags: tuple[str, ...]

    @property
    def bf16(self) -> bool:
        return self.instructions.endswith("_bf16")

    @property
    def amx(self) -> bool:
        return self.instructions == "amx_bf16"

    @property
    def name(self) -> str:
        return f"{self.instructions}x{self.lanes}"

    def file_name(self) -> str:
        """Return a name that changes with the sources, so that a stale library is never loaded."""
        sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
        return f"{self.name}-{hashlib.sha256(repr([self, _FLAGS]).encode() + sources).hexdigest()[:16]}.so"


TARGETS = [
    Target("x86_64", "amx_bf16", 16, (*_BF16, "-DTREADLE_AMX")),
    Target("x86_64", "avx512_bf16", 16, _BF16),
    Target("x86_64", "avx512_bf16", 8, _BF16),
    Target("x86_64", "avx512", 16, _AVX512),
    Target("x86_64", "avx2", 8, ("-mavx2", "-mfma")),
    Target("aarch64", "neon", 4, ()),
]
"""The widest come first."""


def targets_for_this_machine() -> list[Target]:
    return [target for target in TARGETS if platform.system() == "Linux" and target.machine == platform.machine()]


def build(target: Target, folder: Path, command: Sequence[str] = ()) -> Path:
    """Build a library with its checksum. `command` is the compiler and any further flags, by default $CXX or g++."""
    folder.mkdir(parents=True, exist_ok=True)
    library, command = folder / target.file_name(), command or [os.environ.get("CXX", "g++")]
    # Several processes may build at once, and none may load a partly written file.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built, flags = Path(scratch, library.name), [*_FLAGS, *target.flags, f"-DTREADLE_LANES={target.lanes}"]
        subprocess.run([*command, *flags, SOURCES / "library.cpp", "-o", built], check=True, capture_output=True)
        _checksum_file(built).write_bytes(_checksum(built))
        _checksum_file(built).replace(_checksum_file(library))
        built.replace(library)
    return library


def is_intact(library: Path) -> bool:
    """Return whether a library exists and is as it was built. Loading a truncated one would crash the process."""
    try:
        return _checksum_file(library).read_bytes() == _checksum(library)
    except OSError:
        return False


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _checksum_file(library: Path) -> Path:
    return library.with_suffix(".sha256")
