"""The files that a run writes: its run directory, the link to its checkpoints, and the logs of other trackers."""

__all__ = ["directory", "model_files", "trackers"]
