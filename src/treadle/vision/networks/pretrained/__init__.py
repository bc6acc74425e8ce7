"""Downloads and reads pretrained weights, and builds backbones with transformers or timm."""

__all__ = ["backbones", "hub", "model_folder", "weights"]
