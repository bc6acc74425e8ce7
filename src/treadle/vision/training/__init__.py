"""The engine's epoch loop on images, with its optimizers, learning-rate schedule and metric history."""

__all__ = ["epochs", "trainer"]
