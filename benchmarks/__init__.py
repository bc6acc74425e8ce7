"""Speed and memory, ours against the peers'. docs/performance.md gives the commands and the figures."""
