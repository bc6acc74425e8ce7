"""The image trainer: recipes, data, models and the run directory."""
