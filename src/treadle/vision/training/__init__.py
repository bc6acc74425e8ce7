"""The epoch loop on top of the engine, with its optimizers, learning-rate schedule and moving average."""

__all__ = ["epochs", "trainer"]
