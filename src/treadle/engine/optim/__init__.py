"""The optimizer step: loss scaling, gradient clipping and the update rules."""

from treadle.engine.optim.base import Optimizer, Updater, run_grad_hooks
from treadle.engine.optim.functional import (
    add_l2,
    add_scaled,
    clip_factor,
    decay_weight_,
    is_zero,
    lamb_trust_ratio,
    lars_update,
    momentum,
    moving_average,
    orthogonalise,
    rms_normalize,
)
from treadle.engine.optim.loss_scale import LossScale
from treadle.engine.optim.rules import Operands, RuleOptimizer, adam_scalars, apply_adam, slot
from treadle.engine.optim.torch_optimizer import TorchOptimizer, as_list
