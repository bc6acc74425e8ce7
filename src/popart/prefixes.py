"""The prefixes of the tensors that a training session adds to a graph."""

from collections.abc import Callable

GRADIENT, ACCUMULATOR, STEP, UPDATED, RESTORED = "Gradient___", "Accum___", "Step___", "UpdatedVar___", "Restored___"
ACCL, ACCL1, ACCL2, ACCL3 = "Accl___", "Accl1___", "Accl2___", "Accl3___"
LOSS_SCALING = "lossScaling_"
LEARNING_RATE, DECAY_FACTOR = "scaledLearningRate0___default___", "weightDecayScaleFactor0___default___"


def _returning(prefix: str) -> Callable[[], str]:
    return lambda: prefix


reservedGradientPrefix = _returning(GRADIENT)
reservedAccumPrefix = _returning(ACCUMULATOR)
reservedAcclPrefix = _returning(ACCL)
reservedAccl1Prefix = _returning(ACCL1)
reservedAccl2Prefix = _returning(ACCL2)
reservedAccl3Prefix = _returning(ACCL3)
reservedStepPrefix = _returning(STEP)
reservedUpdatedVarPrefix = _returning(UPDATED)
reservedRestoredPrefix = _returning(RESTORED)
reservedLossScalingPrefix = _returning(LOSS_SCALING)
reservedDefaultScaledLearningRate0Prefix = _returning(LEARNING_RATE)
reservedDefaultWeightDecayScaleFactor0Prefix = _returning(DECAY_FACTOR)
