import platform
import shutil

import pytest
import torch

from tests.kernels.remote import Remote
from treadle.engine.compile.kernels import build, native

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
RUNS = [
    *(pytest.param((target, None), id=target.name) for target in native.usable_targets()),
    *(
        pytest.param((target, "asan"), id=f"{target.name}-asan", marks=pytest.mark.long)
        for target in native.usable_targets()
    ),
    pytest.param((build.TARGETS[-1], "qemu"), id="neon-qemu", marks=pytest.mark.long),
]


@pytest.fixture(scope="session", params=RUNS)
def library(request, tmp_path_factory):
    (target, how), remote = request.param, None
    if how == "asan":
        remote = Remote(target, tmp_path_factory.mktemp("asan"), ["g++", "-fsanitize=address"])
    elif how == "qemu":
        if platform.machine() == "aarch64" or not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)):
            pytest.skip(f"needs {CROSS_COMPILER} and {EMULATOR}")
        launcher = [EMULATOR, "-L", "/usr/aarch64-linux-gnu"]
        remote = Remote(target, tmp_path_factory.mktemp("qemu"), [CROSS_COMPILER], launcher)
    yield target, remote
    if remote:
        remote.process.communicate()
        assert remote.process.returncode == 0


@pytest.fixture
def target(library, monkeypatch):
    """Sends every call to one library."""
    (target, remote), threads = library, torch.get_num_threads()
    monkeypatch.setattr(
        native, "target_for", lambda _, *counts: None if any(n % target.lanes for n in counts) else target
    )
    for name in ("call", "address") if remote else ():
        monkeypatch.setattr(native, name, getattr(remote, name))
    yield target
    torch.set_num_threads(threads)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    if not native.target_for(request.param):
        pytest.skip("this CPU has no kernels for the dtype")
    return request.param
