"""The forward and backward pass of one norm group, and the accumulation of such passes into an update."""

from treadle.engine.step.accumulator import ByReplica, Ledger, Row, Turn, accumulate, merged
from treadle.engine.step.forward_backward import INFERRED, Held, Pass, Request, Step
from treadle.engine.step.recompute import as_kept, keeping

__all__ = [
    "INFERRED",
    "ByReplica",
    "Held",
    "Ledger",
    "Pass",
    "Request",
    "Row",
    "Step",
    "Turn",
    "accumulate",
    "as_kept",
    "keeping",
    "merged",
]
