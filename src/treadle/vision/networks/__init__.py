"""Builds, loads and saves a `Network`: a built-in model, pretrained weights, a model file or a user's function."""

__all__ = [
    "adapters",
    "checkpoint_weights",
    "familiarity",
    "heat_maps",
    "loading",
    "model_card",
    "network",
    "onnx_export",
    "onnx_familiarity",
    "overlay",
    "pretrained",
]
