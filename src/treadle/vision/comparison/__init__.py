"""Compares models image by image, and by their size, speed and options: `treadle compare`, and each export's check."""

__all__ = ["comparing", "cost", "paired"]
