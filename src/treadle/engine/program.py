"""What the engine runs. Each front end turns its kind of model into a `Program`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.watch import Watched

Tensors = dict[str, Tensor]


class Moments(NamedTuple):
    """The per-channel mean and biased variance that a batch norm measured over `values` values each."""

    mean: Tensor
    variance: Tensor
    values: int


class PooledNorm(NamedTuple):
    """A batch norm whose moving statistics, named here, move once per update. See statistics.py."""

    mean: str
    variance: str
    momentum: float


@dataclass
class Frame:
    """One pass through a program: what its stages read, and what they leave besides their outputs.

    Stages take weights and state from here and never write to those tensors. That keeps a pass free of
    side effects, so that it can be traced, repeated or thrown away.
    """

    weights: Tensors
    state: Tensors
    training: bool
    key: Tensor
    wanted: Collection[str]
    """The named tensors that the outfeed asks for."""

    named: Tensors = field(default_factory=dict)
    new_state: Tensors = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    """By the names in `Program.pooled_norms`."""
    penalties: list[Tensor] = field(default_factory=list)
    """Scalars to add to the loss."""


Stage = Callable[[Any, Frame], Any]


class Restart(Exception):
    """A stage has given up a shortcut that the model cannot take. The pass is to be run again from its start."""


def restarting(run_pass: Callable[..., Any], *arguments: Any) -> Any:
    with suppress(Restart):
        return run_pass(*arguments)
    return run_pass(*arguments)


class Program(ABC):
    """A list of differentiable stages, and the tensors that they work on.

    The first stage takes the inputs, each later one takes what the one before returned, and the last
    returns the model's output. Samples lie along the first axis.
    """

    stages: Sequence[Stage]
    names: Collection[str]
    """The named tensors that a frame may ask for."""
    pooled_norms: Mapping[str, PooledNorm] = {}

    @abstractmethod
    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move the weights and state to `device`, with floats in `dtype`. Weights keep their identity."""

    @abstractmethod
    def weights(self) -> Tensors:
        """Return the model's own weights, which the engine updates in place if they require gradients."""

    @abstractmethod
    def state(self) -> Tensors:
        """Return the model's own tensors that passes change without gradients, such as moving statistics."""

    @abstractmethod
    def layers(self) -> list[Watched]:
        """Return the objects whose Python values steer the stages. A graph is reused while those stay the same."""

    def bind(self, frame: Frame) -> AbstractContextManager[None]:
        """Return a context that spans a whole pass: the stages, the loss and the gradients."""
        return nullcontext()
