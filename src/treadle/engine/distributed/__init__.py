"""The processes of a torchrun job: process groups, collectives and batch norm across processes."""

from treadle.engine.distributed import collectives, sync_batch_norm
from treadle.engine.distributed.buckets import Form, Packing
from treadle.engine.distributed.collectives import ALONE, Group, talking
from treadle.engine.distributed.mesh import Team
from treadle.engine.distributed.sync_batch_norm import Span, Spanning, active_spanning, batch_norm

__all__ = [
    "ALONE",
    "Form",
    "Group",
    "Packing",
    "Span",
    "Spanning",
    "Team",
    "active_spanning",
    "batch_norm",
    "collectives",
    "sync_batch_norm",
    "talking",
]
