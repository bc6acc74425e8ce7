"""Downloads and reads pretrained weights, and builds backbones with transformers or timm."""
