"""Losses that also put their per-sample values in an outfeed queue."""

from collections.abc import Sequence
from typing import Any

from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from treadle.engine.core import Frame, Receiver, active_frame
from treadle.errors import InputError
from treadle.keras.outfeed import OutfeedQueue

__all__ = ["wrap_loss_in_enqueuer"]


def wrap_loss_in_enqueuer(loss_class: type, keys: Sequence[str] | OutfeedQueue) -> type:
    """Return a subclass of a Keras loss whose instances enqueue the unreduced, unweighted loss of each sample.

    Each instance has an `outfeed_queue`. Each call fills the next of `keys`, and the dict is enqueued when
    it is full. So one instance on two heads needs two keys, which follow the order of Keras's calls: that
    of a list of outputs, or the sorted names of a dict. Given a queue in place of keys, all instances
    enqueue a bare tensor there.

    A saved model holds the plain loss.

    Raises:
        NameError: `loss_class` has no `call` method.
    """
    if not isinstance(loss_class, type) or not callable(getattr(loss_class, "call", None)):
        raise NameError(f"{loss_class!r} is not a class with a `call` method, such as keras.losses.MeanSquaredError")
    if not isinstance(keys, OutfeedQueue) and (isinstance(keys, str) or not keys or len(set(keys)) < len(keys)):
        raise InputError(f"keys={keys!r} is not valid; use a list of different names, or an outfeed queue")

    class Enqueuing(loss_class):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.outfeed_queue = keys if isinstance(keys, OutfeedQueue) else OutfeedQueue()
            self._collector = None if isinstance(keys, OutfeedQueue) else _Collector(keys, self.outfeed_queue)

        def call(self, y_true: Any, y_pred: Any) -> Any:
            values = super().call(y_true, y_pred)
            if not in_symbolic_scope():
                self.outfeed_queue.enqueue(values) if self._collector is None else self._collector.add(values)
            return values

    for name in ("__name__", "__qualname__", "__module__"):
        setattr(Enqueuing, name, getattr(loss_class, name))
    return Enqueuing


class _Collector(Receiver):
    def __init__(self, keys: Sequence[str], queue: OutfeedQueue) -> None:
        super().__init__()
        self._keys = list(keys)
        self._queue = queue
        self._values: list[Any] = []
        self._place: tuple[Frame | None, int | None] = None, None

    def add(self, values: Any) -> None:
        frame = active_frame()
        replica = None if frame is None else frame.replica
        if frame is not self._place[0] or replica != self._place[1]:
            self._values, self._place = [], (frame, replica)
        self._values.append(values)
        if frame is not None:
            frame.send(self._check_calls, len(self._values))
        if len(self._values) == len(self._keys):
            content, self._values, self._place = dict(zip(self._keys, self._values, strict=True)), [], (None, None)
            self._queue.enqueue(content)

    def _check_calls(self, last_counts: dict[int, int], replicas: int) -> None:
        if (calls := min(last_counts.values())) < len(self._keys):
            raise InputError(f"the loss has {len(self._keys)} keys, but is called {calls} times in a step")
