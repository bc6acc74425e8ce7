"""The options of `treadle train`: their table, their value types, recipe files and the built-in recipes."""

__all__ = ["batch_plan", "checks", "config", "defaults", "recipe", "tasks", "values"]
