"""The options of `treadle train`: their table, their value types, recipe files and the built-in recipes."""

__all__ = ["config", "defaults", "recipe", "tasks", "values"]
