"""The private parts of torch that `core` uses. The rest of the engine gets `pytree` and `TorchDispatchMode` here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "foreach_copy", "pytree", "takes_generator", "version"]


def foreach_copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def version(tensor: Tensor) -> int:
    """Return autograd's count of the in-place changes to a tensor."""
    return tensor._version


def takes_generator(operator: Any) -> bool:
    return any("generator" in str(getattr(operator, name)._schema) for name in operator.overloads())
