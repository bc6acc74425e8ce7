"""Sums gradients over a group bucket by bucket, while the backward pass is still running.

The processes need not make the same calls: their data may take other branches, or run out. So the collectives come in
rounds. A round starts with each process saying, on the host, which gradients it has ready and which weights it needs,
and all of them then serve every request. A process that has finished keeps serving until all have.
"""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from treadle.engine.core import Tensors
from treadle.engine.distributed import buckets
from treadle.engine.distributed.buckets import TensorSpec, make_buckets
from treadle.engine.distributed.collectives import Group
from treadle.engine.distributed.shards import Shards


class GradientExchange:
    """Sums one update's gradients. With `shards`, each process gets only its part of each sum.

    Args:
        serve: Gathers the bucket of weights with this number, which some process has asked for with `request`.
    """

    def __init__(self, group: Group, shards: Shards | None = None, serve: Callable[[int], None] | None = None) -> None:
        self._group, self._shards, self._serve = group, shards, serve
        self.sharded = shards is not None
        self._ready: Tensors = {}
        self._ready_bytes = 0
        self._in_flight = deque[Callable[[], Tensors]]()
        self._sums: Tensors = {}

    def accepts(self, gradient: Tensor) -> bool:
        return not gradient.is_sparse and not (self._shards and self._shards.axis(gradient.shape) is None)

    def add(self, name: str, gradient: Tensor) -> None:
        self._ready[name] = self._ready[name] + gradient if name in self._ready else gradient
        self._ready_bytes += gradient.nbytes
        if self._ready_bytes >= buckets.BUCKET_BYTES:
            self._round()

    def request(self, bucket: int) -> None:
        self._round(wanted=bucket)

    def drain(self, gradients: Tensors) -> None:
        """Pop and add those of `gradients` that it accepts, then serve the other processes until all have drained."""
        for name in [name for name, gradient in gradients.items() if self.accepts(gradient)]:
            self.add(name, gradients.pop(name))
        while not self._round(done=True):
            pass

    def sums(self) -> Tensors:
        self._wait(0)
        sums, self._sums = self._sums, {}
        return sums

    def _round(self, *, wanted: int | None = None, done: bool = False) -> bool:
        """Return whether all processes are done."""
        ready, self._ready, self._ready_bytes = self._ready, {}, 0
        reports = self._group.all_gather(({name: TensorSpec.of(x) for name, x in ready.items()}, wanted, done))
        for bucket in sorted({bucket for _, bucket, _ in reports if bucket is not None}):
            assert self._serve
            self._serve(bucket)
        specs = {name: spec for own, _, _ in reports for name, spec in own.items()}
        start = self._shards.start_reduce_scatter if self._shards else self._group.start_all_reduce
        for names in make_buckets(specs):
            self._in_flight.append(start(ready, {name: specs[name] for name in names}))
            if self._shards:  # A bucket in flight is whole. On a CPU it would only compete with the pass for cores.
                self._wait(0 if self._shards.device.type == "cpu" else 1)
        return all(done for *_, done in reports)

    def _wait(self, left: int) -> None:
        while len(self._in_flight) > left:
            for name, total in self._in_flight.popleft()().items():
                self._sums[name] = self._sums[name].add_(total) if name in self._sums else total
