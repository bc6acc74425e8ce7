"""The engine's epoch loop on images, with its losses, optimizers, learning-rate schedule and metric history."""

__all__ = ["calibrate", "epochs", "losses", "trainer"]
