"""A queue that layers, losses and metrics put tensors in, and that the host reads."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import torch
from keras import tree
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from treadle.engine.core import Receiver, active_frame
from treadle.engine.data import stack
from treadle.errors import InputError


class _Row(NamedTuple):
    by_replica: dict[int, Any]
    replicas: int


class OutfeedQueue(Receiver):
    """Keeps what each micro-step enqueues or, with `last`, only the newest. Compiling changes nothing.

    Results are host tensors in the nest that was enqueued. With several replicas they have an axis for
    those, in which replicas and samples that the data did not fill read NaN.
    """

    def __init__(self, *, last: bool = False) -> None:
        super().__init__()
        self._rows: deque[_Row] = deque(maxlen=1 if last else None)
        self._newest: _Row | None = None

    @property
    def enqueued(self) -> bool:
        """Whether anything has ever been enqueued. The queue may be empty by now."""
        return self._newest is not None

    def enqueue(self, tensors: Any) -> None:
        """Add a tensor or a nest of them. It may be called once in a replica's pass."""
        if in_symbolic_scope() or any(isinstance(leaf, keras.KerasTensor) for leaf in tree.flatten(tensors)):
            return  # Keras is only working out shapes.
        content = tree.map_structure(lambda x: x if isinstance(x, Tensor) else keras.ops.convert_to_tensor(x), tensors)
        frame = active_frame()
        if frame is None:
            if any(isinstance(leaf, FakeTensor) for leaf in tree.flatten(content)):
                raise RuntimeError("it enqueues to an outfeed queue")
            self._receive({0: tree.map_structure(lambda tensor: tensor.detach().clone(), content)}, 1)
        elif any(sent.sink == self._receive and sent.replica in (None, frame.replica) for sent in frame.messages):
            raise InputError("an outfeed queue takes one enqueue in a step; enqueue a dict, or use a second queue")
        else:
            frame.send(self._receive, content)

    def dequeue(self) -> Any:
        """Empty the queue, and return [micro-steps, replicas, ...], or [replicas, ...] for `last`.

        The replicas' axis is left out if there is only one.

        Raises:
            ValueError: Nothing was ever enqueued or, for `last`, nothing since the queue was emptied.
        """
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        if self._newest is None or (self._rows.maxlen and not rows):
            raise InputError("nothing has been enqueued" + (" since the last dequeue" if self.enqueued else ""))
        replicas = max(row.replicas for row in rows or [self._newest])
        nests = [_joined(row, replicas) for row in rows or [self._newest]]
        if self._rows.maxlen:
            return tree.map_structure(_on_host, nests[-1])
        return tree.map_structure(lambda *tensors: _on_host(stack(tensors)[: len(rows)]), *nests)

    def __iter__(self) -> Iterator[Any]:
        """Take out one micro-step at a time."""
        while self._rows:
            row = self._rows.popleft()
            yield tree.map_structure(_on_host, _joined(row, row.replicas))

    def _receive(self, by_replica: dict[int, Any], replicas: int) -> None:
        self._newest = _Row(by_replica, replicas)
        self._rows.append(self._newest)


def _joined(row: _Row, replicas: int) -> Any:
    if replicas == 1:
        return row.by_replica[0]
    nests = [row.by_replica[replica] for replica in sorted(row.by_replica)]
    return tree.map_structure(lambda *tensors: stack(tensors, length=replicas), *nests)


def _on_host(tensor: Tensor) -> Tensor:
    """NumPy has no bfloat16."""
    return tensor.cpu().float() if tensor.dtype == torch.bfloat16 else tensor.cpu()
