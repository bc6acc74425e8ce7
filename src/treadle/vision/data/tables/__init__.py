"""Reads files of rows (delimited text, JSON and parquet) into one `Table`, without interpreting its columns."""

__all__ = ["parquet", "readers", "table"]
