"""The private parts of torch that this package uses, besides `nn.Module._apply`, which `Module` has to override."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

try:
    from torch.utils._python_dispatch import _disable_current_modes
except ImportError:
    _disable_current_modes = None  # type: ignore[assignment]


def in_fake_mode() -> bool:
    try:
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    except AttributeError:
        return type(torch.empty(0)) is not Tensor


def disable_dispatch_modes() -> AbstractContextManager[Any]:
    """Suspend any trace. If this torch version cannot, raise, because fake tensors would be cached as constants."""
    if _disable_current_modes is None and in_fake_mode():
        raise RuntimeError(f"torch {torch.__version__} cannot trace an ONNX model; run it uncompiled")
    return nullcontext() if _disable_current_modes is None else _disable_current_modes()


def as_literal(tensor: Tensor) -> Tensor:
    """Mark a real tensor as a literal of the current trace, if any, so that the compiler may inline its values."""
    return torch.ops.aten.lift_fresh_copy(tensor) if in_fake_mode() else tensor


def nonstrict_trace(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have Dynamo record only the function's tensor operations. If torch lacks that feature, run it eagerly."""
    return getattr(torch._dynamo, "nonstrict_trace", torch.compiler.disable)(function)


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def has_forward_or_kwargs_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks_with_kwargs)
