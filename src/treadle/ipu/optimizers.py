"""Graphcore's automatic loss scaling (ALS), implemented as ordinary dynamic loss scaling."""

from typing import Any

import keras
from torch import Tensor

from treadle.engine.optim import LossScale
from treadle.errors import InputError, UnsupportedError


@keras.saving.register_keras_serializable("treadle")
class ALSOptimizer(keras.optimizers.LossScaleOptimizer):
    """Multiplies the loss scale by `increase_factor` after `update_frequency` updates in a row with no overflow.

    Graphcore lowers the scale when a histogram shows many gradients close to overflowing. Here it is lowered when
    any gradient overflows, and that update is skipped. There is no histogram, so its arguments are refused.
    """

    def __init__(
        self,
        opt: Any,
        initial_loss_scaling_factor: float = 1,
        update_frequency: int = 8,
        increase_factor: float = 2,
        max_loss_scaling_factor: float = 32768,
        *histogram_args: Any,
        name: str | None = None,
        **histogram_kwargs: Any,
    ) -> None:
        if histogram_args or histogram_kwargs:
            refused = "accumulate_statistics_over_update_period" if histogram_args else min(histogram_kwargs)
            raise UnsupportedError(f"ALSOptimizer does not support {refused}: it has no histogram, so leave it out")
        if not (0 < initial_loss_scaling_factor <= max_loss_scaling_factor and update_frequency >= 1 < increase_factor):
            raise InputError(
                "ALSOptimizer needs 0 < initial_loss_scaling_factor <= max_loss_scaling_factor, "
                "update_frequency >= 1 and increase_factor > 1"
            )
        super().__init__(keras.optimizers.get(opt), float(initial_loss_scaling_factor), update_frequency, name)
        self.scale_growth = {"factor": increase_factor, "maximum": max_loss_scaling_factor}

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(trainable_variables)
        scale, streak = self._next_scale(grads, self.dynamic_scale, self.step_counter)
        super().apply(grads, trainable_variables)
        self.dynamic_scale.assign(scale)
        self.step_counter.assign(streak)

    def stateless_apply(self, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> tuple[Any, Any]:
        weights, state = super().stateless_apply(optimizer_variables, grads, trainable_variables)
        indices = {id(variable): index for index, variable in enumerate(self.variables)}
        scale, streak = indices[id(self.dynamic_scale)], indices[id(self.step_counter)]
        state[scale], state[streak] = self._next_scale(grads, optimizer_variables[scale], optimizer_variables[streak])
        return weights, state

    def _next_scale(self, grads: Any, value: Any, streak: Any) -> tuple[Tensor, Tensor]:
        """Return the next scale and `step_counter` by the engine's rule: Keras's has a fixed factor and no maximum."""
        value, streak = (keras.ops.convert_to_tensor(part).detach().clone() for part in (value, streak))
        LossScale(value, streak, self.dynamic_growth_steps, **self.scale_growth).record(bool(self.check_finite(grads)))
        return value, streak

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | dict(self.scale_growth)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ALSOptimizer":
        inner = keras.saving.deserialize_keras_object(config["inner_optimizer"], custom_objects)
        settings = (config[key] for key in ("initial_scale", "dynamic_growth_steps", "factor", "maximum"))
        return cls(inner, *settings, name=config["name"])
