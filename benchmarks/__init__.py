"""Speed and memory of treadle against baselines. docs/performance.md gives the commands and the results."""
