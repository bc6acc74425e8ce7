"""The private parts of torch that `step` uses."""

from torch import Tensor


def version(tensor: Tensor) -> int:
    """Return autograd's count of the in-place changes to a tensor."""
    return tensor._version
