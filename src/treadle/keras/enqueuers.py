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

    Each instance has an `outfeed_queue`. Each call stores its values under the next of `keys`, and the dict is
    enqueued once all keys are filled. So one instance on two heads needs two keys, in the order of Keras's calls:
    list order for a list of outputs, sorted by name for a dict. If `keys` is a queue, all instances enqueue a bare
    tensor to it. A saved model holds `loss_class` itself, without the queue.

    Raises:
        NameError: `loss_class` has no `call` method.
    """
    if not isinstance(loss_class, type) or not callable(getattr(loss_class, "call", None)):
        raise NameError(f"{loss_class!r} is not a class with a `call` method, such as keras.losses.MeanSquaredError")
    if not isinstance(keys, OutfeedQueue) and (isinstance(keys, str) or not keys or len(set(keys)) < len(keys)):
        raise InputError(f"keys={keys!r} is not valid; use a list of different names, or an outfeed queue")

    class EnqueuingLoss(loss_class):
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
        setattr(EnqueuingLoss, name, getattr(loss_class, name))
    return EnqueuingLoss


class _Collector(Receiver):
    """Collects the values of a loss's successive calls in one replica's pass, and enqueues them as a dict."""

    def __init__(self, keys: Sequence[str], queue: OutfeedQueue) -> None:
        super().__init__()
        self._keys = list(keys)
        self._queue = queue
        self._values: list[Any] = []
        self._pass: tuple[Frame | None, int | None] = None, None

    def add(self, values: Any) -> None:
        frame = active_frame()
        replica = None if frame is None else frame.replica
        if frame is not self._pass[0] or replica != self._pass[1]:
            self._values, self._pass = [], (frame, replica)
        self._values.append(values)
        if frame is not None:
            frame.send(self._check_calls, len(self._values))
        if len(self._values) == len(self._keys):
            content, self._values, self._pass = dict(zip(self._keys, self._values, strict=True)), [], (None, None)
            self._queue.enqueue(content)

    def _check_calls(self, calls_by_replica: dict[int, int], replicas: int) -> None:
        if (calls := min(calls_by_replica.values())) < len(self._keys):
            raise InputError(f"the loss has {len(self._keys)} keys, but is called {calls} times in a step")
