"""Assigns images to training, validation and test by content hash, and records which a model has trained on."""

__all__ = ["conflicts", "grouped", "identity", "lineage", "manifest", "sampling", "split"]
