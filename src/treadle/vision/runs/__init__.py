"""The run directory, and what a run logs to it and to other trackers."""

__all__ = ["directory", "history", "trackers"]
