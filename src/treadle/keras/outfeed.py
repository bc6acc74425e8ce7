"""A queue through which layers, losses and metrics send tensors to the host."""

import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import torch
from keras import tree
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from torch import Tensor

from treadle.engine.core import Receiver, active_frame
from treadle.engine.data import stack
from treadle.errors import InputError


class _Entry(NamedTuple):
    by_replica: dict[int, Any]
    replicas: int


class OutfeedQueue(Receiver):
    """Keeps what each micro-step enqueues or, with `last=True`, only the newest entry. Works in compiled steps too.

    Entries come back as host tensors, in the structure that was enqueued. With several replicas they gain a
    replica axis, and replicas or samples for which the data ran out are filled with NaN.
    """

    def __init__(self, *, last: bool = False) -> None:
        super().__init__()
        self._entries: deque[_Entry] = deque(maxlen=1 if last else None)
        self._newest: _Entry | None = None

    @property
    def enqueued(self) -> bool:
        """Whether anything has ever been enqueued. The queue may be empty by now."""
        return self._newest is not None

    def enqueue(self, tensors: Any) -> None:
        """Add a tensor or a nested structure of tensors. Call this at most once per replica in each micro-step."""
        if in_symbolic_scope() or any(isinstance(leaf, keras.KerasTensor) for leaf in tree.flatten(tensors)):
            return  # Keras is only inferring shapes.
        content = tree.map_structure(lambda x: x if isinstance(x, Tensor) else keras.ops.convert_to_tensor(x), tensors)
        frame = active_frame()
        if frame is None:
            if any(map(_is_fake, tree.flatten(content))):
                raise RuntimeError("the code being traced enqueues to an outfeed queue")
            self._receive({0: tree.map_structure(lambda tensor: tensor.detach().clone(), content)}, 1)
        elif any(sent.sink == self._receive and sent.replica in (None, frame.replica) for sent in frame.messages):
            raise InputError("an outfeed queue takes one enqueue in a step; enqueue a dict, or use a second queue")
        else:
            frame.send(self._receive, content)

    def dequeue(self) -> Any:
        """Empty the queue, and return [micro-steps, replicas, ...], or [replicas, ...] for `last`.

        The replica axis is omitted if there is only one replica.

        Raises:
            ValueError: Nothing was ever enqueued or, for `last`, nothing since the queue was emptied.
        """
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        if self._newest is None or (self._entries.maxlen and not entries):
            raise InputError("nothing has been enqueued" + (" since the last dequeue" if self.enqueued else ""))
        replicas = max(entry.replicas for entry in entries or [self._newest])
        pytrees = [_stack_replicas(entry, replicas) for entry in entries or [self._newest]]
        if self._entries.maxlen:
            return tree.map_structure(to_host, pytrees[-1])
        return tree.map_structure(lambda *tensors: to_host(stack(tensors)[: len(entries)]), *pytrees)

    def __iter__(self) -> Iterator[Any]:
        """Remove and yield one micro-step's entry at a time."""
        while self._entries:
            entry = self._entries.popleft()
            yield tree.map_structure(to_host, _stack_replicas(entry, entry.replicas))

    def _receive(self, by_replica: dict[int, Any], replicas: int) -> None:
        self._newest = _Entry(by_replica, replicas)
        self._entries.append(self._newest)


def _is_fake(value: Any) -> bool:
    """Whether `value` is a tracing `FakeTensor`. That class is private torch API, so allow for it being absent."""
    return isinstance(value, getattr(sys.modules.get("torch._subclasses.fake_tensor"), "FakeTensor", ()))


def _stack_replicas(entry: _Entry, replicas: int) -> Any:
    if replicas == 1:
        return entry.by_replica[0]
    pytrees = [entry.by_replica[replica] for replica in sorted(entry.by_replica)]
    return tree.map_structure(lambda *tensors: stack(tensors, length=replicas), *pytrees)


def to_host(tensor: Tensor) -> Tensor:
    """Move to the CPU, and cast bfloat16 to float32, since NumPy has no bfloat16."""
    return tensor.cpu().float() if tensor.dtype == torch.bfloat16 else tensor.cpu()
