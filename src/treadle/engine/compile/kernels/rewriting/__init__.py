"""Edits a traced graph: replaces ATen operators with the native ones, and fuses their neighbours into them."""
