"""What one stage group of a torch module tells the next, besides its tensors."""

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from treadle.engine.distributed import Group, detect_lost_worker
from treadle.engine.pipelining.calls import Name


class Sent(NamedTuple):
    lineage: int
    name: Name | None
    requires_grad: bool


@dataclass
class Transcript:
    """The course of a forward pass, from its start to the end of a stage group."""

    calls: list[int] = field(default_factory=list)
    """The hash of each torch call."""
    writes: int = 0
    """A hash of the calls that changed a tensor in place, in order, and of the buffers' lineage."""
    answers: dict[tuple[int, bool], list[bytes]] = field(default_factory=dict)
    """The pickled results that shapes alone do not give, by call and by whether they are its own or its operators'."""
    sent: list[Sent | None] = field(default_factory=list)
    """For each tensor in the message. None if this pass did not compute it."""
    aliased: list[int] = field(default_factory=list)
    """The indices of the sent tensors that share memory with another."""
    rng_count: int = 0

    def to_bytes(self) -> bytes:
        return pickle.dumps(self)

    @staticmethod
    def from_bytes(data: bytes) -> "Transcript":
        return pickle.loads(data) if data else Transcript()


class TranscriptChannel:
    """Carries transcripts, whose size varies, beside the schedule's messages, whose size cannot. They go over gloo."""

    def __init__(self, group: Group, ranks: list[int]) -> None:
        self._handle, self._ranks = group.handle, ranks
        self._pending: list[tuple[Any, Tensor]] = []

    def send(self, index: int, data: bytes | None) -> None:
        """Start sending from stage group `index` to the next. None means that the pass has been refused."""
        content = [torch.from_numpy(np.frombuffer(data, np.uint8).copy())] if data else []
        for tensor in (torch.tensor([len(data or b"")]), *content):
            with detect_lost_worker():
                work = dist.isend(tensor, group=self._handle, group_dst=self._ranks[index + 1], tag=index + 1)
            self._pending.append((work, tensor))

    def receive(self, index: int) -> bytes | None:
        """Return the next transcript for stage group `index`."""

        def fill(tensor: Tensor) -> Tensor:
            with detect_lost_worker():
                dist.recv(tensor, group=self._handle, group_src=self._ranks[index - 1], tag=index)
            return tensor

        size = int(fill(torch.zeros(1, dtype=torch.int64)))
        return fill(torch.empty(size, dtype=torch.uint8)).numpy().tobytes() if size else None

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        with detect_lost_worker():
            for work, _ in pending:
                work.wait()
