"""The tasks (each with its activation and scores), and the metrics that decide which model is better."""

__all__ = [
    "calibration",
    "class_weights",
    "intervals",
    "label_matching",
    "metrics",
    "multi_label",
    "records",
    "regression",
    "scores",
    "single_label",
    "task",
    "thresholds",
]
