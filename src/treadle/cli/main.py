"""The `treadle` entry point: runs a command, and turns its errors into one line and an exit status."""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from treadle.cli import flags
from treadle.errors import InputError, printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may be unable to encode a file name.
        if sys.platform == "win32" and not sys.stdout.isatty():  # Or a CSV file gets a code page and blank lines.
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    # When run from a shell, include the time spent on imports, which is about the CPU time used so far.
    started = time.time() - (time.process_time() if argv is None else 0)
    try:
        arguments = flags.parse(sys.argv[1:] if argv is None else argv)
        arguments.started = started
        if arguments.command != "run":
            atexit.register(gc.freeze)  # Otherwise the final collection of torch and Keras takes over a second.
            return _command(arguments.command)(arguments)
        if not (arguments.module or Path(arguments.target).exists()):
            raise InputError(f"there is no script {arguments.target}; to run a module, use `treadle run -m MODULE`")
    except InputError as error:
        return _fail(error, BAD_INPUT)
    except BrokenPipeError:  # As in `treadle predict ... | head`. Redirect stdout, or its flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (FloatingPointError, OSError) as error:
        return _fail(error, FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    from treadle.compat import launch

    launch.run(arguments.target, arguments.rest, module=arguments.module)  # Outside the try, to keep tracebacks.
    return 0


def _command(name: str) -> Callable[[argparse.Namespace], int]:
    """Import only this command's code. Each but `evaluate` is `run`, in the module of its name."""
    module, function = ("model_commands", name) if name == "evaluate" else (name, "run")
    return getattr(importlib.import_module(f"treadle.cli.{module}"), function)


def _fail(cause: object, status: int) -> int:
    print("treadle:", printable(" ".join(str(cause).splitlines())), file=sys.stderr)
    return status
