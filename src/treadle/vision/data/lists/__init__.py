"""The reader for CSV lists of images and labels."""

__all__ = ["csv_sets", "folder_check"]
