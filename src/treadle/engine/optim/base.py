"""The end of an update: the summed gradients are unscaled, and the optimizer steps once or not at all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.engine.core import HALF_DTYPES, KeyedRNG, Tensors, upcast_to_float32
from treadle.engine.distributed import Group
from treadle.engine.optim.loss_scale import LossScale


class Optimizer(ABC):
    """A front end's optimizer, with its schedule and clipping."""

    joint_norm: Callable[[Tensors], Tensor] | None = None
    """Set in a pipeline of processes, where `norm` covers the other stages too, and so every process must call it."""

    @abstractmethod
    def begin_execution(self, weights: Tensors) -> list[str]:
        """Return the names of the weights to train. The user's code has run, and may have changed anything."""

    @abstractmethod
    def step(self, weights: Tensors, gradients: Tensors, unscale: float) -> None:
        """Move the weights by `gradients` times `unscale`. None of these tensors is narrower than float32.

        In a pipeline of processes, `weights` are only those of this one.
        """

    def repeat_step(self, weights: Tensors, gradients: Tensors) -> None:
        """As `step`, right after one that had gradients of the same names and forms, and also an `unscale` of 1."""
        self.step(weights, gradients, 1.0)

    def norm(self, norms: Tensors) -> Tensor:
        """Return the joint L2 norm of gradients, given that of each."""
        return self.joint_norm(norms) if self.joint_norm else torch.linalg.vector_norm(torch.stack([*norms.values()]))

    def drop_foreign_state(self, weights: Tensors, own: Tensors) -> None:
        """Keep no state on the device but that of the `own` weights."""
        for name, slots in self.slots().items():
            for slot in slots if name else ():
                slot.data = slot.data.to(weights[name].device)

    def slots(self) -> dict[str, list[Tensor]]:
        """Return the state that exists for every weight, by the weight's name, and under "" any other."""
        return {}

    def skip(self) -> None:  # noqa: B027
        """Take note of an update that is left out."""


@dataclass(frozen=True)
class Updater:
    optimizer: Optimizer
    loss_scale: LossScale | None = None

    @property
    def scale(self) -> float:
        return 1.0 if self.loss_scale is None else self.loss_scale.value.item()

    def apply(
        self,
        weights: Tensors,
        gradients: Tensors,
        unscale: float,
        rounding: Callable[[str], KeyedRNG | None],
        pipeline_group: Group,
    ) -> bool:
        """Step on the gradients of the scaled loss, and return False if the processes of `chain` had to skip."""
        unscale /= self.scale
        if self.loss_scale is not None:
            finite = not pipeline_group.any(not _all_finite(gradients))
            self.loss_scale.record(finite)
            if not finite:
                self.optimizer.skip()
                return False
        if any(weights[name].dtype in HALF_DTYPES for name in gradients):
            with upcast_to_float32([weights[name] for name in gradients], map(rounding, gradients)):
                self.optimizer.step(weights, gradients, unscale)
        else:
            self.optimizer.step(weights, gradients, unscale)
        return True


def _all_finite(gradients: Tensors) -> bool:
    flags = [
        (gradient._values() if gradient.is_sparse else gradient).isfinite().all() for gradient in gradients.values()
    ]
    return not flags or bool(torch.stack(flags).all())
