"""Transfer learning from a pretrained backbone: feature extraction, a linear probe, then fine-tuning."""

__all__ = ["features", "linear_probe", "phases", "resize_modes", "time_budget", "token_cache"]
