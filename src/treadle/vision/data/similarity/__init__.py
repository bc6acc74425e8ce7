"""Finds each vector's nearest neighbours, and with them the resized or recompressed copies of an image."""

__all__ = ["near_copies", "neighbours", "thumbnails"]
