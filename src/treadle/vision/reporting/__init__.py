"""What a run shows: progress, report.html and summary.json."""

__all__ = ["progress", "report", "summary"]
