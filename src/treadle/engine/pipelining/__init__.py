"""Pipeline parallelism across processes, and the automatic choice of stages."""

from treadle.engine.pipelining.balance import LayerCost, balanced_splits, survey
from treadle.engine.pipelining.runner import PipelineRunner
