"""The forward and backward pass of one norm group, and the accumulation of such passes into an update."""

from treadle.engine.step.accumulator import Accumulator, MicroStepOutput, PassInput
from treadle.engine.step.densities import true_densities, with_densities
from treadle.engine.step.forward_backward import INFERRED, ForwardBackward, ModelTensors, PassResult, PassSpec
from treadle.engine.step.pooled_scores import PooledScores
from treadle.engine.step.recompute import saved_for_recompute, saving_for_recompute
