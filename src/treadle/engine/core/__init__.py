"""The interfaces that front ends implement (`Program`, `Objective`), and the types that the whole engine shares."""

from treadle.engine.core.frame import Frame, Message, Moments, Receiver, active_frame, address_of, deliver, sink_at
from treadle.engine.core.numerics import NumericsChecks, check_state
from treadle.engine.core.objective import FunctionObjective, Objective, Score
from treadle.engine.core.program import Guarded, PooledNorm, Program, RetryPass, Stage, stage_starts, with_retries
from treadle.engine.core.rng import KeyedRNG, make_key
from treadle.engine.core.rounding import HALF_DTYPES, upcast_to_float32
from treadle.engine.core.tensors import MicroBatch, Tensors, copy_into
from treadle.engine.core.torch_internals import TorchDispatchMode, foreach_copy, pytree
from treadle.engine.core.train_state import TrainState

__all__ = [
    "HALF_DTYPES",
    "Frame",
    "FunctionObjective",
    "Guarded",
    "KeyedRNG",
    "Message",
    "MicroBatch",
    "Moments",
    "NumericsChecks",
    "Objective",
    "PooledNorm",
    "Program",
    "Receiver",
    "RetryPass",
    "Score",
    "Stage",
    "Tensors",
    "TorchDispatchMode",
    "TrainState",
    "active_frame",
    "address_of",
    "check_state",
    "copy_into",
    "deliver",
    "foreach_copy",
    "make_key",
    "pytree",
    "sink_at",
    "stage_starts",
    "upcast_to_float32",
    "with_retries",
]
