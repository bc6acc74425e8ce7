"""Runs a script or a module as `python` would, with the emulated TensorFlow API installed."""

import gc
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from treadle.compat import importing, names

_OTHER_FRAMEWORKS = ("popdist", "poptorch", "popxl")


def run(target: str, arguments: Sequence[str], *, module: bool) -> None:
    os.environ["KERAS_BACKEND"] = "torch"
    # Import libraries before the script's folder joins `sys.path`, because its files could shadow their imports.
    importing.install()
    gc.freeze()  # Otherwise the garbage collector spends seconds scanning the libraries' objects, mostly at exit.
    sys.argv = [target, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if module else Path(target).resolve().parent)
    try:
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(target).absolute()), run_name="__main__")
    except ModuleNotFoundError as error:
        if error.name in _OTHER_FRAMEWORKS or (error.name or "").startswith("tensorflow"):
            error.add_note(f"{error.name} is not provided by `treadle run`. {names.PORTING}")
        raise
