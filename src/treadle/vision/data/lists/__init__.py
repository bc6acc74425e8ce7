"""Reads CSV lists of images and labels, and checks class folders against such lists."""

__all__ = ["csv_sets", "folder_check"]
