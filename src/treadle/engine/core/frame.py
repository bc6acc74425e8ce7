"""`Frame`, the context of one forward pass: the tensors that stages read, and their side outputs."""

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
"""A host callback, such as an outfeed queue's. Called with ({replica: value} for one micro-step, replica count)."""


_ADDRESSES = itertools.count()
_RECEIVERS: WeakValueDictionary[int, "Receiver"] = WeakValueDictionary()


class Receiver:
    """Base class of objects with `Sink` methods. Each gets a serial number, which identifies it across processes."""

    def __init__(self) -> None:
        self._address = next(_ADDRESSES)
        _RECEIVERS[self._address] = self


def address_of(sink: Any) -> tuple[int, str]:
    return sink.__self__._address, sink.__name__


def sink_at(address: tuple[int, str]) -> Sink:
    return getattr(_RECEIVERS[address[0]], address[1])


class Moments(NamedTuple):
    """A batch norm's per-channel mean and biased variance, and the number of values in each channel."""

    mean: Tensor
    variance: Tensor
    values: int | Tensor


class Message(NamedTuple):
    sink: Sink
    replica: int | None
    """The sending replica's index in its norm group, or None if a layer sent values for the whole group."""
    content: Any


def deliver(messages: Iterable[Message], replicas: int) -> None:
    """Call each sink with its messages of one micro-step."""
    by_sink: dict[Sink, dict[Any, Any]] = {}
    for sink, replica, content in messages:
        by_sink.setdefault(sink, {})[replica or 0] = content
    for sink, contents in by_sink.items():
        sink(contents, replicas)


@dataclass
class Frame:
    """The context of one forward pass. Stages read `weights` and `state`, and put any changes in `new_state`.

    That keeps a pass free of side effects, so that it can be traced, repeated or thrown away.
    """

    weights: Tensors
    state: Tensors
    metric_state: Tensors
    training: bool
    rng: KeyedRNG
    requested: Collection[str] = ()
    """The names of the intermediate tensors to put in `named`, for the outfeed."""
    checks: NumericsChecks | None = None
    replica: int | None = None
    """The replica whose loss is being computed, as an index within its norm group."""
    means: Any = None
    """The pass's `MeanInterceptor`, if it has one."""

    named: Tensors = field(default_factory=dict)
    retained: Tensors = field(default_factory=dict)
    """Tensors whose gradients go into `named` under the same keys, as with `retain_grad`."""
    new_state: Tensors = field(default_factory=dict)
    new_metric_state: Tensors = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    """The batch mean and variance of each batch norm in `Program.pooled_norms`."""
    penalties: list[Tensor] = field(default_factory=list)
    """Scalars to add to the loss."""
    layer_losses: list[tuple[Any, Tensor]] = field(default_factory=list)
    """(layer, value) for each call of Keras's `add_loss`. Keras's own `compute_loss` sums them."""
    messages: list[Message] = field(default_factory=list)

    def send(self, sink: Sink, content: Any) -> None:
        """Queue a pytree of tensors, which the loop passes to `sink` after the update. Works in a compiled pass too."""
        copied = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), content)
        self.messages.append(Message(sink, self.replica, copied))

    def for_backward(self) -> "Frame":
        """Return a frame to bind for a deferred backward pass, in which `torch.utils.checkpoint` may rerun layers."""
        return Frame(self.weights, self.state, self.metric_state, self.training, self.rng)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)


_ACTIVE: ContextVar[Frame | None] = ContextVar("frame", default=None)


def active_frame() -> Frame | None:
    return _ACTIVE.get()
