"""Graphcore's automatic loss scaling, as dynamic loss scaling."""

from typing import Any

import keras

from treadle.errors import InputError, UnsupportedError


@keras.saving.register_keras_serializable("treadle")
class ALSOptimizer(keras.optimizers.LossScaleOptimizer):
    """In `fit`, the scale grows by `increase_factor` after `update_frequency` finite updates in a row.

    Graphcore lowers it when many gradients come close to overflowing. Here it falls when one does, and that
    update is skipped. So the arguments that tune Graphcore's histogram are refused.
    """

    def __init__(
        self,
        opt: Any,
        initial_loss_scaling_factor: float = 1,
        update_frequency: int = 8,
        increase_factor: float = 2,
        max_loss_scaling_factor: float = 32768,
        name: str | None = None,
        **histogram: Any,
    ) -> None:
        if histogram:
            raise UnsupportedError(f"ALSOptimizer does not support {min(histogram)}: its scale follows overflows")
        if not (0 < initial_loss_scaling_factor <= max_loss_scaling_factor and update_frequency >= 1 < increase_factor):
            raise InputError(
                "ALSOptimizer needs 0 < initial_loss_scaling_factor <= max_loss_scaling_factor, "
                "update_frequency >= 1 and increase_factor > 1"
            )
        super().__init__(keras.optimizers.get(opt), float(initial_loss_scaling_factor), update_frequency, name)
        self.scale_growth = {"factor": increase_factor, "maximum": max_loss_scaling_factor}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | dict(self.scale_growth)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ALSOptimizer":
        inner = keras.saving.deserialize_keras_object(config["inner_optimizer"], custom_objects)
        return cls(inner, *(config[k] for k in ("initial_scale", "dynamic_growth_steps", "factor", "maximum", "name")))
