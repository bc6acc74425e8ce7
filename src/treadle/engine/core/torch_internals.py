"""The private parts of torch that `core` uses. The rest of the engine gets `pytree` and `TorchDispatchMode` here."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

__all__ = ["TorchDispatchMode", "pytree"]


def foreach_copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def version(tensor: Tensor) -> int:
    """Return autograd's count of the in-place changes to a tensor."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def active_dispatch_modes() -> list[Any]:
    """Return this thread's dispatch modes, innermost last. Autograd's threads inherit those of the caller."""
    return _get_current_dispatch_mode_stack()


@contextmanager
def outside_modes() -> Iterator[None]:
    """Suspend tracing and every other mode, to make a real tensor that later passes can use."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        yield


def in_function_transform() -> bool:
    """Return whether the caller runs under `torch.vmap` or another of `torch.func`'s transforms."""
    return torch._C._are_functorch_transforms_active()


def has_grad_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


@contextmanager
def suspended_grad_hooks(weights: Iterable[Tensor]) -> Iterator[None]:
    tables = (table for weight in weights for table in (weight._backward_hooks, weight._post_accumulate_grad_hooks))
    saved = [(table, dict(table)) for table in tables if table]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


def takes_generator(operator: Any) -> bool:
    return any("generator" in str(getattr(operator, name)._schema) for name in operator.overloads())
