"""Graphcore's IPU Keras API on ordinary hardware. It only translates: `treadle.keras` does the work."""

import treadle.keras  # noqa: F401  # Imported before Keras, so that a wrong backend gets a clear error.
from treadle.ipu import config, ipu_outfeed_queue, ipu_strategy, utils
from treadle.ipu.optimizers import ALSOptimizer
from treadle.ipu.options import (
    GradientAccumulationReductionMethod,
    PipelineSchedule,
    RecomputationMode,
    ReplicatedMetricReductionMethod,
)
from treadle.ipu.pipeline_stage import PipelineStage

__all__ = [
    "ALSOptimizer",
    "GradientAccumulationReductionMethod",
    "PipelineSchedule",
    "PipelineStage",
    "RecomputationMode",
    "ReplicatedMetricReductionMethod",
    "config",
    "ipu_outfeed_queue",
    "ipu_strategy",
    "utils",
]
