"""Graphcore's `ipu.utils`."""

from treadle.ipu import config

__all__ = ["reset_ipu_seed"]


def reset_ipu_seed(seed: int) -> None:
    """Set the source of the models' random draws and of stochastic rounding."""
    config.change_system(seed=seed)
