"""The `model.model_factory` module of Graphcore's CNN application."""

from typing import Any

import keras

from treadle.compat import seeds
from treadle.vision import models

__all__ = ["ModelFactory"]


class ModelFactory(models.ModelFactory):
    @staticmethod
    def create_model(model_name: str, *args: Any, **kwargs: Any) -> keras.Model:
        """Build a model. For a ResNet, first skip one seed per kernel, because Graphcore initializes each twice."""
        if "resnet" in model_name:
            with keras.StatelessScope(initialize_variables=False):
                unused = models.ModelFactory.create_model(model_name)
            for _ in (layer for layer in unused.layers if hasattr(layer, "_kernel")):
                seeds.next_seeds()
        return models.ModelFactory.create_model(model_name, *args, **kwargs)
