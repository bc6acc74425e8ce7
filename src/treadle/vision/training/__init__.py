"""The epoch loop on top of the engine, with its optimizers, learning-rate schedule, EMA and metric history."""

__all__ = ["epochs", "trainer"]
