"""Writes a model as one ONNX file, simplified and optionally in int8, and measures that file."""

__all__ = ["writing"]
