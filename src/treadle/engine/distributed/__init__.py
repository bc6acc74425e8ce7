"""The processes of a torchrun job: process groups, collectives and batch norm across processes."""

from treadle.engine.distributed.buckets import FlatBuffer, TensorSpec, make_buckets
from treadle.engine.distributed.collectives import (
    SINGLE_PROCESS,
    Group,
    detect_lost_worker,
    select_device,
    was_restarted,
    world_group,
    write_on_rank_zero,
)
from treadle.engine.distributed.exchange import GradientExchange
from treadle.engine.distributed.mesh import Mesh
from treadle.engine.distributed.shards import Shards, is_dtensor, unsharded
from treadle.engine.distributed.sync_batch_norm import (
    SyncBatchNormMode,
    SyncGroup,
    active_sync_mode,
    batch_norm_with_moments,
)
