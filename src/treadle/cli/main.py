"""The entry point, and its exit codes."""

import io
import sys

from treadle.cli import flags, train
from treadle.errors import InputError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name need not fit the terminal's encoding.
    try:
        return train.run(flags.parse(argv))
    except InputError as error:
        return _fail(error, BAD_INPUT)
    except (FloatingPointError, OSError) as error:
        return _fail(error, FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)


def _fail(cause: object, status: int) -> int:
    print("treadle:", " ".join(str(cause).splitlines()), file=sys.stderr)
    return status
