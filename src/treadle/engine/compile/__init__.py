"""Traces a function of tensors, compiles it with Inductor, and decides when a compiled graph can be reused."""

from treadle.engine.compile import guards, policy
from treadle.engine.compile.graph_cache import BoundFunction, Compiler, GraphCache, flatten_with_signature
from treadle.engine.compile.partition import PartitionedGraphCache
