"""The entry point, and its exit codes."""

import atexit
import gc
import io
import os
import sys
import time

from treadle.cli import flags, model_commands, run, summary, train
from treadle.errors import InputError, printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_COMMANDS = {
    "train": train.run,
    "evaluate": model_commands.evaluate,
    "predict": model_commands.predict,
    "export": model_commands.export,
    "summary": summary.run,
}


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name need not fit the terminal's encoding.
    # As a process of its own, it has so far only been loading modules.
    started = time.time() - (time.process_time() if argv is None else 0)
    try:
        arguments = flags.parse(sys.argv[1:] if argv is None else argv)
        arguments.started = started
        if arguments.command != "run":
            atexit.register(gc.freeze)  # Collecting the objects of torch and Keras at exit takes over a second.
            return _COMMANDS[arguments.command](arguments)
        run.check(arguments)
    except InputError as error:
        return _fail(error, BAD_INPUT)
    except BrokenPipeError:  # As in `treadle predict ... | head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (FloatingPointError, OSError) as error:
        return _fail(error, FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    return run.run(arguments)  # A script's errors keep their tracebacks.


def _fail(cause: object, status: int) -> int:
    print("treadle:", printable(" ".join(str(cause).splitlines())), file=sys.stderr)
    return status
