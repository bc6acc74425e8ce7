"""One pass through a program: what its stages read, and what they leave besides their outputs."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from treadle.engine.core.numerics import NumericsChecks
from treadle.engine.core.rng import KeyedRNG
from treadle.engine.core.tensors import Tensors
from treadle.engine.core.torch_internals import pytree

Sink = Callable[[dict[int, Any], int], None]
"""Takes what the replicas sent it in one micro-step, by replica, and the plan's number of replicas."""


_ADDRESSES = itertools.count()
_RECEIVERS: WeakValueDictionary[int, "Receiver"] = WeakValueDictionary()


class Receiver:
    """A sink is a method of one of these. All processes make them in the same order, and so know each other's."""

    def __init__(self) -> None:
        self._address = next(_ADDRESSES)
        _RECEIVERS[self._address] = self


def address_of(sink: Any) -> tuple[int, str]:
    return sink.__self__._address, sink.__name__


def sink_at(address: tuple[int, str]) -> Sink:
    return getattr(_RECEIVERS[address[0]], address[1])


class Moments(NamedTuple):
    """The per-channel mean and biased variance that a batch norm measured over `values` values each."""

    mean: Tensor
    variance: Tensor
    values: int | Tensor


class Message(NamedTuple):
    sink: Sink
    replica: int | None
    """The sender's place in its norm group. None is a layer, which works on the whole group at once."""
    content: Any


def deliver(messages: Iterable[Message], replicas: int) -> None:
    """Hand one micro-step's messages to their sinks."""
    by_sink: dict[Sink, dict[Any, Any]] = {}
    for sink, replica, content in messages:
        by_sink.setdefault(sink, {})[replica] = content
    for sink, contents in by_sink.items():
        sink(contents, replicas)


@dataclass
class Frame:
    """Stages take their tensors from here and never write to them.

    That keeps a pass free of side effects, so that it can be traced, repeated or thrown away.
    """

    weights: Tensors
    state: Tensors
    metric_state: Tensors
    training: bool
    rng: KeyedRNG
    requested: Collection[str] = ()
    """The named tensors that the outfeed asks for."""
    checks: NumericsChecks | None = None
    replica: int | None = None
    """While the objective runs, the place in the norm group of the replica that it scores."""
    recomputing: bool = False
    """Whether a stage is being recomputed. Such a frame is thrown away."""

    named: Tensors = field(default_factory=dict)
    retained: Tensors = field(default_factory=dict)
    """Tensors whose gradients are to become the named tensors of these names."""
    new_state: Tensors = field(default_factory=dict)
    new_metric_state: Tensors = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    """By the names in `Program.pooled_norms`."""
    penalties: list[Tensor] = field(default_factory=list)
    """Scalars to add to the loss."""
    layer_losses: list[tuple[Any, Tensor]] = field(default_factory=list)
    """Terms that layers have added, each with its layer, for a front end whose loss collects them itself."""
    messages: list[Message] = field(default_factory=list)

    def send(self, sink: Sink, content: Any) -> None:
        """Have the loop hand a nest of tensors to `sink` once the update is done, compiled or not."""
        copied = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), content)
        self.messages.append(Message(sink, self.replica, copied))

    def for_recompute(self) -> "Frame":
        """Return a frame in which the next stage does again what it is about to do in this one."""
        state, metric_state = self.state | self.new_state, self.metric_state | self.new_metric_state
        rng = KeyedRNG(self.rng.key, self.rng.count, self.rng.part)
        return Frame(self.weights, state, metric_state, self.training, rng, recomputing=True)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)


_ACTIVE: ContextVar[Frame | None] = ContextVar("frame", default=None)


def active_frame() -> Frame | None:
    """Return the frame of the pass that the caller is running in."""
    return _ACTIVE.get()
