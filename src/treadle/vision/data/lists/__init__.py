"""Makes a dataset from lists of images and labels, and checks class folders against such lists."""

__all__ = ["columns", "corrections", "discovery", "folder_check", "image_paths", "list_sets", "predictions", "targets"]
