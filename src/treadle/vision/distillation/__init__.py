"""`--teacher`: trains a student to give a teacher's outputs and features on the same augmented images."""

__all__ = ["batches", "loss", "preparation", "program", "teacher"]
