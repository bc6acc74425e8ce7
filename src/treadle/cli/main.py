"""The entry point, and its exit codes."""

import io
import sys

from treadle.cli import flags, run, summary, train
from treadle.errors import InputError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name need not fit the terminal's encoding.
    try:
        arguments = flags.parse(sys.argv[1:] if argv is None else argv)
        if arguments.command != "run":
            return {"summary": summary.run, "train": train.run}[arguments.command](arguments)
        run.check(arguments)
    except InputError as error:
        return _fail(error, BAD_INPUT)
    except (FloatingPointError, OSError) as error:
        return _fail(error, FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    return run.run(arguments)  # A script's errors keep their tracebacks.


def _fail(cause: object, status: int) -> int:
    print("treadle:", " ".join(str(cause).splitlines()), file=sys.stderr)
    return status
