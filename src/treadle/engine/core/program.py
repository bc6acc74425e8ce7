"""What the engine runs. Each front end turns its kind of model into a `Program`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from treadle.engine.core.frame import Frame
from treadle.engine.core.tensors import Tensors
from treadle.errors import InputError, UnsupportedError, nearest

Stage = Callable[[Any, Frame], Any]


class PooledNorm(NamedTuple):
    """A batch norm whose moving statistics, named here, move once per update. See statistics.py."""

    mean: str
    variance: str
    momentum: float


@dataclass(frozen=True)
class Guarded:
    """Something that holds values: a layer, a function, a container or another object."""

    name: str
    holder: Any
    skip: Callable[[str], bool] = lambda name: False
    """Picks out the attributes that are its framework's own bookkeeping."""


class RetryPass(Exception):
    """A shortcut that the model cannot take has been given up for good. The pass is to be run again."""


def with_retries(run_pass: Callable[..., Any], *arguments: Any) -> Any:
    while True:
        try:
            return run_pass(*arguments)
        except RetryPass:
            continue


def stage_starts(splits: Sequence[str], places: Mapping[str, int], kind: str) -> list[int]:
    """Return where each stage starts, given where each name first runs. `kind` says what a name has to be."""
    starts, previous = [0], "the start of the model"
    for name in splits:
        if name not in places:
            raise InputError(f"splits names {name!r}, which is not {kind}{nearest(name, places)}")
        if places[name] <= starts[-1]:
            raise InputError(f"splits must be in the order that they run, but {name!r} is not after {previous}")
        starts.append(places[name])
        previous = repr(name)
    return starts


class Program(ABC):
    """A model as differentiable stages, and the tensors that they work on."""

    names: Collection[str]
    """The named tensors that a frame may ask for."""
    pooled_norms: Mapping[str, PooledNorm] = {}
    uses_rng = True
    """False promises that a pass draws no random numbers, which spares it the watch on every operation."""

    @abstractmethod
    def make_stages(self, splits: Sequence[str]) -> Sequence[Stage]:
        """Return the stages, of which all but the first begin at one of the named layers.

        The first takes the inputs, and the last returns the model's output. Each other hands the next all
        that later stages need, so a tensor may skip stages. Samples lie along the first axis.
        """

    def layer_names(self, inputs: Any) -> list[str]:
        """Return names in the order that they run, of which all but the first would do as splits."""
        raise UnsupportedError("this kind of model cannot be split automatically")

    @abstractmethod
    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move the weights and state to `device`, with floats in `dtype`. Weights keep their identity."""

    @abstractmethod
    def weights(self) -> Tensors:
        """Return the model's own weights, which the engine updates in place if they require gradients."""

    @abstractmethod
    def state(self) -> Tensors:
        """Return the model's own tensors that passes change without gradients, such as moving statistics."""

    def metric_state(self) -> Tensors:
        """Return the model's own tensors that each pass takes over from the one before, in inference too.

        Those of a metric are the usual case. Unlike state, they are never averaged over the norm groups.
        """
        return {}

    @abstractmethod
    def guarded(self) -> list[Guarded]:
        """Return the objects whose Python values steer the stages. A graph is reused while those stay the same."""

    def bind(self, frame: Frame) -> AbstractContextManager[None]:
        """Return a context that spans a whole pass: the stages, the loss and the gradients."""
        return nullcontext()
