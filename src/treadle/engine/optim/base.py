"""The `Optimizer` that front ends implement, and the `Updater` that unscales the gradients and steps it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core import HALF_DTYPES, KeyedRNG, Tensors, has_grad_hooks, stored_values, upcast_to_float32
from treadle.engine.distributed import Group, Shards
from treadle.engine.optim.loss_scale import LossScale
from treadle.errors import UnsupportedError


class Optimizer(ABC):
    """A front end's optimizer, with its schedule and clipping."""

    distributed_norm: Callable[[Tensors], Tensor] | None = None
    """Under pipeline parallelism, the collective that computes `global_norm`. Every process must then call it."""

    needs_closure = False
    """Whether the optimizer evaluates the loss several times in an update, as L-BFGS does. See `step_with_closure`."""

    @abstractmethod
    def begin_execution(self, weights: Tensors) -> list[str]:
        """Re-read any settings that user code may have changed, and return the names of the weights to train."""

    @abstractmethod
    def step(self, weights: Tensors, gradients: Tensors, unscale: float) -> None:
        """Update the weights from `gradients` times `unscale`. All of these tensors are float32 or float64.

        Under pipeline parallelism, `weights` are only those that this process owns.
        """

    def step_with_closure(self, weights: Tensors, closure: Callable[[], tuple[Tensor, Tensors]]) -> None:
        """Update the weights. `closure` returns the loss and the gradients at their current values."""
        raise NotImplementedError

    def check_shardable(self) -> None:  # noqa: B027
        """Raise `UnsupportedError` if `step_shards` might not give the result of `step`."""

    def step_shards(self, weights: Tensors, parts: Tensors, gradients: Tensors, unscale: float, shards: Shards) -> None:
        """Like `step`, but update `parts`, the DTensors that stand in for the trained `weights`, and shard the state.

        `gradients` are DTensors too, so a norm in a formula is that of the whole tensor. The compiler is paused.
        """
        raise UnsupportedError(f"{type(self).__name__} cannot be sharded; use shard='none'")

    def is_plain(self) -> bool:
        """Return whether a step is known to run no user code, such as a scheduler or a hook."""
        return False

    def zero_grad(self) -> None:  # noqa: B027
        """Called before an execution's first update, to clear the weights' `.grad`."""

    def end_execution(self) -> None:  # noqa: B027
        """Called after an execution's last update."""

    last_gradients: Any = None
    """What `end_execution` needs of the last step. Each update first clears it, to free the gradients' memory."""

    def repeat_step(self, weights: Tensors, gradients: Tensors) -> None:
        """A faster `step`, for when the last step had gradients of the same names and signatures, and `unscale` 1."""
        self.step(weights, gradients, 1.0)

    def global_norm(self, norms: Tensors) -> Tensor:
        if self.distributed_norm:
            return self.distributed_norm(norms)
        return torch.linalg.vector_norm(torch.stack([*norms.values()])) if norms else torch.zeros(())

    def keep_owned_state(self, weights: Tensors, owned: Tensors) -> None:
        """Keep optimizer state on the device only for the weights that this process owns."""
        for name, slots in self.slots().items():
            for slot in slots if name else ():
                slot.data = slot.data.to(weights[name].device)

    def slots(self) -> dict[str, list[Tensor]]:
        """Return optimizer state by weight name, for a pipeline to broadcast. The key "" holds the global state."""
        return {}

    def skip(self) -> None:  # noqa: B027
        """Called in place of `step` when an update is skipped for non-finite gradients."""


@dataclass(frozen=True)
class Updater:
    optimizer: Optimizer
    loss_scale: LossScale | None = None

    @property
    def scale(self) -> float:
        return 1.0 if self.loss_scale is None else self.loss_scale.value.item()

    def wraps_step(self, weights: Tensors) -> bool:
        """Return whether `apply` does more than step the optimizer, so that `repeat_step` cannot replace it."""
        return self.loss_scale is not None or any(w.dtype in HALF_DTYPES or has_grad_hooks(w) for w in weights.values())

    def apply(
        self,
        weights: Tensors,
        gradients: Tensors,
        unscale: float,
        rounding: Callable[[str], KeyedRNG | None],
        group: Group,
        step: Callable[[Tensors, Tensors, float], None] | None = None,
    ) -> bool:
        """Unscale and step. With a loss scale, skip and return False if any of `group` has a non-finite gradient."""
        unscale, step = unscale / self.scale, step or self.optimizer.step
        if self.loss_scale is not None:
            finite = not group.any(not _all_finite(gradients))
            self.loss_scale.record(finite)
            if not finite:
                self.optimizer.skip()
                return False
        if any(weights[name].dtype in HALF_DTYPES for name in gradients):
            with upcast_to_float32([weights[name] for name in gradients], map(rounding, gradients)):
                step(weights, *run_grad_hooks(weights, gradients, unscale))
        else:
            step(weights, *run_grad_hooks(weights, gradients, unscale))
        return True


def run_grad_hooks(weights: Tensors, gradients: Tensors, unscale: float) -> tuple[Tensors, float]:
    """Let autograd run the weights' hooks on an update's gradients. Return the results, and the `unscale` still due."""
    hooked = [name for name in gradients if has_grad_hooks(weights[name])]
    if not hooked:
        return gradients, unscale
    try:
        for name, gradient in gradients.items():
            weights[name].grad = None if name in hooked else gradient * unscale  # A hook may read another weight's.
        torch.autograd.backward([weights[name] for name in hooked], [gradients[name] * unscale for name in hooked])
        return {name: grad for name in gradients if (grad := weights[name].grad) is not None}, 1.0
    finally:
        for name in gradients:
            weights[name].grad = None


def _all_finite(gradients: Tensors) -> bool:
    flags = [stored_values(gradient).isfinite().all() for gradient in gradients.values()]
    return not flags or bool(torch.stack(flags).all())
