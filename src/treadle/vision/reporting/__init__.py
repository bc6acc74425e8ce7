"""What a run shows: progress, report.html and summary.json."""
