"""All of compat's uses of private torch API."""

from typing import Any

import torch
from torch import Tensor


def next_sequence_nr() -> int:
    """Return the number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def sequence_nr(node: Any) -> int:
    return node._sequence_nr()


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Return a count that rises with each change in place."""
    return tensor._version
