"""The epoch loop that `Trainer.fit` and `treadle train` share, and the rest of `fit`: its options, files and resume."""

from treadle.engine.fitting.epoch_loop import BaseEpochLoop, Chunk, Diverged
from treadle.engine.fitting.fit import Fit, TrainerParts
from treadle.engine.fitting.options import FitOptions
from treadle.engine.fitting.signals import stop_on_signal
from treadle.engine.fitting.state import History, LoopState
