"""Runs `treadle` commands, given as a JSON list, with the limits of Windows. Start it with `-X warn_default_encoding`.

treadle's own modules see a standard library without its POSIX-only parts. Other packages have branches for Windows, and
keep the real one. For all code, a file that is open or mapped cannot be moved or deleted, and no symlink can be made.
"""

import builtins
import ctypes
import errno
import fcntl
import json
import os
import platform
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
_OF_OS = """
    O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_SYNC O_TMPFILE chown fchmod fchown fdatasync fork fwalk getegid
    geteuid getgid getloadavg getpgid getuid killpg lockf mkfifo nice pathconf posix_fadvise posix_fallocate pread
    preadv pwrite pwritev readv sched_getaffinity sched_setaffinity sendfile setpgid setsid statvfs sync sysconf uname
    wait wait4 writev
"""
_SIGNALS = (
    "SIGABRT SIGFPE SIGILL SIGINT SIGSEGV SIGTERM SIG_DFL SIG_IGN Signals getsignal raise_signal signal strsignal"
)


def _open(path, *args):
    if Path(path).is_dir():
        raise PermissionError(errno.EACCES, "a folder cannot be opened", path)
    return os.open(path, *args)


def _fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "fsync needs a file that is open for writing")


class _Library(ctypes.CDLL):
    def __init__(self, name):
        super().__init__(os.fspath(name))  # None, for the process's own symbols, is an error.


def _like(module, without=(), **replaced):
    return SimpleNamespace(**{name: x for name, x in vars(module).items() if name not in without} | replaced)


_REPLACEMENTS = {
    "os": _like(os, _OF_OS.split(), name="nt", open=_open, fsync=_fsync),
    "signal": _like(signal, vars(signal).keys() - _SIGNALS.split()),
    "sys": _like(sys, platform="win32"),
    "platform": _like(platform, system=lambda: "Windows", machine=lambda: "AMD64", libc_ver=lambda: ("", "")),
    "ctypes": _like(ctypes, CDLL=_Library),
}


def _import(name, globals=None, *args, real=builtins.__import__, **kwargs):
    if (globals or {}).get("__name__", "").partition(".")[0] in ("treadle", "popart"):
        if name in _MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}")
        if name in _REPLACEMENTS:
            return _REPLACEMENTS[name]
    return real(name, globals, *args, **kwargs)


def _files_in_use():
    paths = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text("utf-8").splitlines()]
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            paths += [str(link.readlink())] * link.is_file()
    return paths


def _audit(event, args):
    if event == "os.symlink":
        raise OSError(errno.EPERM, "A required privilege is not held by the client")
    if event in ("os.rename", "os.remove", "shutil.rmtree"):
        if sys._getframe(1).f_globals["__name__"].startswith(("filelock", "tempfile")) and event == "os.remove":
            return
        targets = [os.path.realpath(os.fsdecode(path)) for path in args[: 2 if event == "os.rename" else 1]]
        for used in _files_in_use():
            if any(used == target or used.startswith(f"{target}/") for target in targets):
                raise PermissionError(errno.EACCES, "The file is being used by another process", used)


if __name__ == "__main__":
    builtins.__import__ = _import
    sys.addaudithook(_audit)
    warnings.filterwarnings("error", category=EncodingWarning, module="treadle")
    from treadle.cli.main import main
    from treadle.vision.transfer import token_cache

    token_cache.MAX_MIB_IN_MEMORY = 0  # So that the tokens go to the disk.
    Path("statuses.json").write_text(json.dumps([main(argv) for argv in json.loads(sys.argv[1])]), "utf-8")
