"""Traces a function of tensors, compiles it with Inductor, and decides when a compiled graph can be reused."""

from treadle.engine.compile import policy
from treadle.engine.compile.frozen import FrozenFunction
from treadle.engine.compile.graph_cache import BoundFunction, Compiler, GraphCache, InferenceGraphCache
from treadle.engine.compile.guards import PassGuards, StockGuards, UserCode, is_stock
from treadle.engine.compile.inductor import can_compile_for, why_no_inductor
from treadle.engine.compile.kernels import usable_targets
from treadle.engine.compile.partition import PartitionedGraphCache
from treadle.engine.compile.tracing import flatten_with_signature, infer_result
