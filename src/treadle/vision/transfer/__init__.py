"""The phases of a run that starts from a pretrained backbone: features, a linear probe, and fine-tuning."""

__all__ = ["phases", "resize_modes", "time_plan"]
