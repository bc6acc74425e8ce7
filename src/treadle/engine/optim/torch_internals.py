"""The private parts of torch that `optim` uses. On a torch that lacks one, the optimizer's own `step` runs."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_MODULE = importlib.import_module("torch.optim.optimizer")  # `torch.optim` deletes its `optimizer` attribute.
_STEP_COUNTS = WeakIdKeyDictionary()


def can_bypass_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether a compiled rule may replace `optimizer.step()`. It may not if there are step hooks to run."""
    try:
        return not has_step_hooks(optimizer) and _probe()
    except AttributeError:
        return False


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    global_hooks = _MODULE._global_optimizer_pre_hooks or _MODULE._global_optimizer_post_hooks
    return bool(global_hooks or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def fused_sgd_step(group: dict[str, Any], weights: list[Tensor], buffers: list[Tensor]) -> Callable[..., None] | None:
    """Return a function of the gradients that does what a fused `SGD.step` does after its first, without the Python."""
    if not hasattr(torch, "_fused_sgd_"):
        return None
    options = {name: group[name] for name in ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")}
    return lambda gradients: torch._fused_sgd_(weights, gradients, buffers, **options, is_first_step=False)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that it ran before `optimizer.step()`, when that step was compiled or skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def increment_step(counter: Tensor) -> float:
    """Add one to Adam's `step` and return it. A GPU read blocks, so the count is cached until others change it."""
    if counter.is_cpu:
        return float(counter.add_(1))
    version, count = _STEP_COUNTS.get(counter, (None, 0.0))
    count = 1 + (count if version == counter._version else float(counter))
    _STEP_COUNTS[counter] = counter.add_(1)._version, count
    return count


@functools.cache
def _probe() -> bool:
    """Return whether this torch has the attributes that `mark_stepped` and `increment_step` rely on."""
    optimizer = torch.optim.SGD([weight := torch.zeros(())])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    return hasattr(optimizer, "_opt_called") and hasattr(weight, "_version")
