"""The private parts of torch that `core` uses, and the two that the whole engine needs: pytrees and dispatch modes."""

from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]
