"""The interfaces that front ends implement (`Program`, `Objective`), and the types that the whole engine shares."""

from treadle.engine.core.calls import is_in_place, name_of, tensor_arguments
from treadle.engine.core.frame import Frame, Message, Moments, Receiver, active_frame, address_of, deliver, sink_at
from treadle.engine.core.numerics import NumericsChecks, check_state
from treadle.engine.core.objective import RESERVED_NAMES, FunctionObjective, Objective, Score
from treadle.engine.core.program import (
    Guarded,
    MarkedStages,
    PooledNorm,
    Program,
    RetryPass,
    Stage,
    stage_starts,
    with_retries,
)
from treadle.engine.core.rng import KeyedRNG, make_key
from treadle.engine.core.rng_state import keyed_rng_state
from treadle.engine.core.rounding import HALF_DTYPES, upcast_to_float32
from treadle.engine.core.tensors import (
    MicroBatch,
    Tensors,
    constant,
    copy_into,
    is_per_sample_list,
    per_sample_lists,
    stored_values,
    tensors_in,
    upload,
)
from treadle.engine.core.torch_flags import backend_flags
from treadle.engine.core.torch_internals import (
    TorchDispatchMode,
    base_of,
    foreach_copy,
    has_grad_hooks,
    in_function_transform,
    pytree,
    suspended_grad_hooks,
    version,
)
from treadle.engine.core.train_state import TrainState
from treadle.engine.core.trees import collapse, expand, map_tensors
