"""This process's coordinates in the job's `Layout`, and its process groups."""

from collections.abc import Iterator, Sequence

from treadle.engine.core import MicroBatch
from treadle.engine.distributed.collectives import new_subgroups, world_group
from treadle.engine.distributed.sync_batch_norm import SyncGroup
from treadle.engine.layout import choose_layout
from treadle.engine.plan import Plan


class Mesh:
    """The job's processes as a grid, with a row for each data-parallel model copy and a column for each pipeline rank.

    Attributes:
        world: All processes.
        replica_group: The processes that run the same stages as this one, one from each copy of the model.
        pipeline_group: The processes that together run this copy of the model.
        pipeline_rank: This process's rank in `pipeline_group`, which is what `Plan.device_mapping` calls a device.
        replicas: The indices of the replicas that this process runs.
    """

    def __init__(self, plan: Plan, stages: int) -> None:
        self._plan = plan
        self.world = world_group()
        self.layout = choose_layout(plan, stages, self.world.size)
        pipeline_size, size = self.layout.pipeline_size, self.world.size
        data_rank, self.pipeline_rank = divmod(self.world.rank, pipeline_size)
        per_copy = plan.replicas // self.layout.data_parallel_size
        self.replicas = range(data_rank * per_copy, (data_rank + 1) * per_copy)
        self.replica_group = new_subgroups(range(rank, size, pipeline_size) for rank in range(pipeline_size))
        self.pipeline_group = new_subgroups(range(r, r + pipeline_size) for r in range(0, size, pipeline_size))
        # Make a group for each `count`, since the last micro-step may fill only a norm group's first `count` processes.
        per_norm_group = plan.norm_group // per_copy
        self._sync_groups = {
            count: new_subgroups(range(first, first + count) for first in range(0, size, per_norm_group))
            for count in range(2, per_norm_group + 1)
        }

    def owns_micro_batch(self, index: int) -> bool:
        return index % self._plan.replicas in self.replicas

    def is_full(self, batches: Sequence[MicroBatch]) -> bool:
        """Return whether a pass has its full number of samples. Shorter passes are too rare to be worth compiling."""
        replicas = min(self._plan.norm_group, len(self.replicas))
        return sum(batch.samples for batch in batches) >= self._plan.micro_batch * replicas

    def norm_groups(self, step: Sequence[MicroBatch]) -> Iterator[tuple[int, Sequence[MicroBatch], SyncGroup | None]]:
        """Yield (first replica, micro-batches, sync group) for this process's part of each norm group in a step."""
        size, local = self._plan.norm_group, self.replicas
        for first in range(local.start, min(local.stop, len(step)), size):
            group_start = first - first % size
            processes = -(-min(size, len(step) - group_start) // len(local))
            sample_offset = (first - group_start) * self._plan.micro_batch
            sync_group = SyncGroup(self._sync_groups[processes], sample_offset) if processes > 1 else None
            yield first, step[first : min(first + size, local.stop)], sync_group
