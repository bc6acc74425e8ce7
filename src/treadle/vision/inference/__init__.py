"""Runs a trained model: an exported file through ONNX Runtime, without torch, and any other through torch."""

__all__ = ["onnx_backend", "predictor"]
