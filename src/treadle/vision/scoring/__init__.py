"""The task (its loss, metrics and activation), and scores on labelled images."""

__all__ = ["records", "scores", "task"]
