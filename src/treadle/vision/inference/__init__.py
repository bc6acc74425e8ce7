"""Runs a trained model: an exported file through ONNX Runtime, without torch, and any other through torch."""

__all__ = ["predictor"]
