"""Decides from a graph's operators whether the first axis of its inputs is a batch of independent samples."""

from treadle.onnx.independence.tracking import find_dependence

__all__ = ["find_dependence"]
