"""The optimizer step: loss scaling, gradient clipping and the update rules."""

from treadle.engine.optim.base import Optimizer, Updater
from treadle.engine.optim.functional import RULES, Group, Operands, Rule, slot
from treadle.engine.optim.loss_scale import LossScale
from treadle.engine.optim.torch_optimizer import TorchOptimizer

__all__ = ["RULES", "Group", "LossScale", "Operands", "Optimizer", "Rule", "TorchOptimizer", "Updater", "slot"]
