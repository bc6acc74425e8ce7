"""The interfaces that front ends implement (`Program`, `Objective`), and the types that the whole engine shares."""

from treadle.engine.core import hardware
from treadle.engine.core.frame import Frame, Message, Moments, Receiver, active_frame, address_of, deliver, sink_at
from treadle.engine.core.hardware import keep_freed_memory
from treadle.engine.core.numerics import Checks, check_state
from treadle.engine.core.objective import Objective, Score, Scores
from treadle.engine.core.program import PooledNorm, Program, Restart, Stage, Watched, restarting, stage_starts
from treadle.engine.core.rng import Draws, make_key
from treadle.engine.core.rounding import NARROW, widened
from treadle.engine.core.tensors import MicroBatch, Tensors, store
from treadle.engine.core.train_state import Position

__all__ = [
    "NARROW",
    "Checks",
    "Draws",
    "Frame",
    "Message",
    "MicroBatch",
    "Moments",
    "Objective",
    "PooledNorm",
    "Position",
    "Program",
    "Receiver",
    "Restart",
    "Score",
    "Scores",
    "Stage",
    "Tensors",
    "Watched",
    "active_frame",
    "address_of",
    "check_state",
    "deliver",
    "hardware",
    "keep_freed_memory",
    "make_key",
    "restarting",
    "sink_at",
    "stage_starts",
    "store",
    "widened",
]
