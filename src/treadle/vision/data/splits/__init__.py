"""Assigns images to training, validation and test by their content, and records what a model has seen."""

__all__ = ["identity", "lineage", "manifest", "sampling", "split"]
