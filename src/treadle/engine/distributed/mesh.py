"""One process's place in a layout, and the groups that it talks to."""

import operator
from collections.abc import Iterator, Sequence

from treadle.engine.core import MicroBatch
from treadle.engine.distributed import collectives
from treadle.engine.distributed.sync_batch_norm import SyncGroup
from treadle.engine.layout import fit
from treadle.engine.plan import Plan

_SAMPLES = operator.attrgetter("samples")


class Mesh:
    """
    Attributes:
        everyone: All processes.
        peers: The processes with the same stages as this one, in all copies.
        chain: The processes of this copy, by device.
    """

    def __init__(self, plan: Plan, stages: int) -> None:
        self._plan = plan
        self.world = collectives.world_group()
        self.layout = fit(plan, stages, self.world.size)
        depth, size = self.layout.depth, self.world.size
        copy, self.device = divmod(self.world.rank, depth)
        share = plan.replicas // self.layout.copies
        self.replicas = range(copy * share, (copy + 1) * share)
        self.replica_group = self.pipeline_group = collectives.SINGLE_PROCESS
        self._sync_groups: dict[int, collectives.Group] = {}
        if size > 1:
            self.replica_group = collectives.new_subgroups(range(device, size, depth) for device in range(depth))
            self.pipeline_group = collectives.new_subgroups(
                range(start, start + depth) for start in range(0, size, depth)
            )
            # When the data runs out, only the first processes of a norm group may have a micro-batch.
            width = plan.norm_group // share
            for count in range(2, width + 1):
                self._sync_groups[count] = collectives.new_subgroups(
                    range(start, start + count) for start in range(0, size, width)
                )

    def reads(self, position: int) -> bool:
        """Return whether the micro-batch at this place in the data is for one of this process's replicas."""
        return position % self._plan.replicas in self.replicas

    def is_full(self, group: Sequence[MicroBatch]) -> bool:
        """Return whether no sample of a pass is missing. Short ones are too rare to repay compiling."""
        replicas = min(self._plan.norm_group, len(self.replicas))
        return sum(map(_SAMPLES, group)) >= self._plan.micro_batch * replicas

    def groups(self, step: Sequence[MicroBatch]) -> Iterator[tuple[int, Sequence[MicroBatch], SyncGroup | None]]:
        """Yield this process's part of each norm group of a micro-step, after the number of its first replica."""
        size, own = self._plan.norm_group, self.replicas
        for first in range(own.start, min(own.stop, len(step)), size):
            start = first - first % size
            present = -(-min(size, len(step) - start) // len(own))
            sync_group = (
                SyncGroup(self._sync_groups[present], (first - start) * self._plan.micro_batch) if present > 1 else None
            )
            yield first, step[first : min(first + size, own.stop)], sync_group
