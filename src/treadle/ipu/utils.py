"""Graphcore's `ipu.utils`."""

from treadle.ipu import config

__all__ = ["reset_ipu_seed"]


def reset_ipu_seed(seed: int) -> None:
    """Set the seed of the models' random numbers and of stochastic rounding."""
    config.update_system(seed=seed)
