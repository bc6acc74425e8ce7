"""The model of a job, whether it came as a name, pretrained weights, a file or a function."""

__all__ = ["adapters", "card", "checkpoint_weights", "loading", "network", "pretrained"]
