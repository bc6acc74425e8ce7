"""The command line: argument parsing, printed results and exit statuses."""
