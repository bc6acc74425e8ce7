"""Traces a function of tensors, compiles it with Inductor, and decides when a compiled graph can be reused."""

from treadle.engine.compile import guards, policy
from treadle.engine.compile.graph_cache import Bound, Captured, Compiler, examine
from treadle.engine.compile.partition import CapturedHalves

__all__ = ["Bound", "Captured", "CapturedHalves", "Compiler", "examine", "guards", "policy"]
