"""PopART's exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from treadle.errors import InputError


class popart_exception(Exception):
    """The API was misused. The message names the cause."""


class popart_runtime_error(popart_exception):
    """The API was misused while running a session."""


class popart_internal_exception(popart_exception):
    pass


class OutOfMemoryException(popart_exception):
    pass


class poplibs_exception(Exception):
    pass


class poplar_exception(Exception):
    pass


class poplar_runtime_error(poplar_exception):
    pass


class poplar_application_runtime_error(poplar_runtime_error):
    """A floating-point check has failed."""


def require(name: str, value: object, kind: type, *, optional: bool = False) -> None:
    """Raise unless `value` is a `kind`. Otherwise a misplaced argument could be ignored, or pass as another IntEnum."""
    if not (isinstance(value, kind) or (optional and value is None)):
        raise TypeError(f"{name} takes popart's {kind.__name__}, not {value!r}")


@contextmanager
def as_popart_errors(kind: type[popart_exception] = popart_exception) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise kind(str(error)) from error
    except FloatingPointError as error:
        raise poplar_application_runtime_error(str(error)) from error
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryException(str(error)) from error
