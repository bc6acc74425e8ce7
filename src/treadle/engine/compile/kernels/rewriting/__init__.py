"""Edits a traced graph: replaces ATen operators with the native ones, and fuses their neighbours into them."""

from treadle.engine.compile.kernels.rewriting.in_place import is_never_written
from treadle.engine.compile.kernels.rewriting.passes import call_directly, inline_composites, is_mostly_native, rewrite

__all__ = ["call_directly", "inline_composites", "is_mostly_native", "is_never_written", "rewrite"]
