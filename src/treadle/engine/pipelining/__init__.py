"""Pipeline parallelism across processes, and the automatic choice of stages."""

from treadle.engine.pipelining.balance import Layer, balanced, survey
from treadle.engine.pipelining.runner import Pipeline

__all__ = ["Layer", "Pipeline", "balanced", "survey"]
