"""Finds what is wrong with a dataset: labels, copies, outliers, and blank or unreadable images."""

__all__ = ["auditing", "findings", "in_run", "page"]
