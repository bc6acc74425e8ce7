"""`Program`, the engine's view of a model. Each front end implements it for its kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from treadle.engine.core.frame import Frame
from treadle.engine.core.tensors import Tensors
from treadle.errors import InputError, UnsupportedError, did_you_mean

Stage = Callable[[Any, Frame], Any]


class MarkedStages(ABC):
    """A `Stage` that runs the whole model, and reports where each stage starts. `make_stages` repeats it for each."""

    model: nn.Module
    splits: Sequence[str]

    @abstractmethod
    def __call__(self, inputs: Any, frame: Frame) -> Any: ...

    @abstractmethod
    def marking(self, on_start: Callable[[int, Any], None]) -> AbstractContextManager[None]:
        """In the block, call `on_start` as each stage after the first starts, with its index and its first arguments.

        The indices rise. A stage is left out if the model skips its first layer. Inner blocks are called first.
        """


class PooledNorm(NamedTuple):
    """The buffer names of a batch norm whose running statistics change once per optimizer step. See `RunningStats`."""

    mean: str
    variance: str
    momentum: float


@dataclass(frozen=True)
class Guarded:
    """A layer, function or other object whose Python values a compiled graph depends on. See `compile/stock.py`."""

    name: str
    holder: Any
    skip: Callable[[str], bool] = lambda name: False
    """Returns True for the names of attributes to ignore, such as a framework's caches."""


class RetryPass(Exception):
    """Raised by a program that has turned off an optimisation, such as channels_last, to have the pass run again."""


def with_retries(run_pass: Callable[..., Any], *arguments: Any) -> Any:
    while True:
        try:
            return run_pass(*arguments)
        except RetryPass:
            continue


def stage_starts(splits: Sequence[str], first_call: Mapping[str, int], kind: str) -> list[int]:
    """Return the index of each stage's first operation. `kind` describes a valid split name, for the error message."""
    starts, previous = [0], "the start of the model"
    for name in splits:
        if name not in first_call:
            raise InputError(f"splits names {name!r}, which is not {kind}{did_you_mean(name, first_call)}")
        if first_call[name] <= starts[-1]:
            raise InputError(f"splits must be in the order that they run, but {name!r} is not after {previous}")
        starts.append(first_call[name])
        previous = repr(name)
    return starts


class Program(ABC):
    """A model as differentiable stages, and the tensors that they work on."""

    names: Collection[str]
    """The names of the intermediate tensors that the outfeed may request."""
    pooled_norms: Mapping[str, PooledNorm] = {}
    uses_rng = True
    """A program that uses no random numbers sets this to False, to save the cost of the `KeyedRNG` dispatch mode."""

    @abstractmethod
    def make_stages(self, splits: Sequence[str]) -> Sequence[Stage]:
        """Split the model into stages. Each name in `splits` is the first layer of a new stage.

        The first stage takes the inputs, and the last returns the model's output. Each stage passes on every value
        that any later stage needs, so skip connections may cross stages. Samples lie along the first axis.
        A model that can only be called whole returns `MarkedStages` instead.
        """

    def layer_names(self, inputs: Any) -> list[str]:
        """Return layer names in execution order. Any but the first is a valid split."""
        raise UnsupportedError("this kind of model cannot be split automatically")

    @abstractmethod
    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move the weights and state to `device`, and cast floats to `dtype`. Each weight stays the same object."""

    @abstractmethod
    def weights(self) -> Tensors:
        """Return the model's parameters. The engine updates those that require gradients, in place."""

    @abstractmethod
    def state(self) -> Tensors:
        """Return the model's buffers: tensors that training changes without gradients, such as running statistics."""

    def metric_state(self) -> Tensors:
        """Return the tensors that carry over from each pass to the next, in inference too, such as a metric's totals.

        Unlike `state`, they are never averaged over the norm groups.
        """
        return {}

    @abstractmethod
    def guarded(self) -> list[Guarded]:
        """Return the objects whose Python values the stages read, to test that all are stock and to guard them."""

    def module_call(self, inputs: Any) -> Callable[[], Any] | None:
        """Return the model's call on `inputs` as ordinary torch code, for Dynamo to guard. None if there is no such."""
        return None

    def refresh(self) -> bool:
        """Pick up layers and weights that user code has added, removed or replaced. Return whether there were any."""
        return False

    def mode(self, training: bool) -> AbstractContextManager[None]:
        """Return a context manager that holds the model in training or inference mode, around any number of passes."""
        return nullcontext()

    def bind(self, frame: Frame) -> AbstractContextManager[None]:
        """Return a context manager around a whole pass: the stages, the loss and the backward pass."""
        return nullcontext()
