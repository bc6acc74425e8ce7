"""The forward and backward pass of one norm group, and the accumulation of such passes into an update."""

from treadle.engine.step.accumulator import Accumulator, MicroStepOutput, PassInput
from treadle.engine.step.forward_backward import INFERRED, ForwardBackward, ModelTensors, PassResult, PassSpec, cloned
from treadle.engine.step.operators import is_aten, is_random, is_uninitialised, is_view, operands, storage_of
from treadle.engine.step.python_state import PythonState, generator_state, set_generator_state
from treadle.engine.step.torch_internals import (
    disable_dispatch_modes,
    disable_torch_function,
    named_arguments,
    written_tensors,
)
from treadle.engine.step.user_code import inference_guards, pass_guards
