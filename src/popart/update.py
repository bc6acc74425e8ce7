"""Adapts a PopART optimizer to the engine's `Optimizer`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popart import optimizers, prefixes
from popart.enums import DataType
from popart.errors import popart_exception
from popart.rules import RULES
from treadle.engine.compile import BoundFunction, Compiler, GraphCache
from treadle.engine.core import Tensors
from treadle.engine.distributed import Group, Shards, unsharded
from treadle.engine.hardware import widest_float
from treadle.engine.optim import LossScale, Optimizer, Updater, clip_factor
from treadle.errors import did_you_mean

_DTYPES = {
    prefixes.ACCL: "accl1_type",
    prefixes.ACCL1: "accl1_type",
    prefixes.ACCL2: "accl2_type",
    prefixes.ACCL3: "accl3_type",
}


class SessionOptimizer(Optimizer):
    """Holds a session's optimizer state. `step` gets the summed gradients, and divides them by `divisor`."""

    def __init__(
        self,
        optimizer: optimizers.Optimizer,
        weights: Tensors,
        device: torch.device,
        divisor: int,
        *,
        dynamic: bool,
        compiler: Compiler,
    ) -> None:
        self._fixed, self._names, self._divisor = optimizer.fixed_settings(), list(weights), divisor
        self._device = device
        self._variables: dict[tuple[str, str | None], Tensor] = {}
        rule = RULES[str(self._fixed["class"])]
        self._rules = {name: rule(self._hyperparameters(optimizer, name), optimizer.options) for name in weights}
        self._clip_groups = [(self._clip_group_indices(group), group.maxNorm) for group in optimizer.clip_norm_settings]
        scaling = optimizer.lossScaling()
        scale = LossScale(torch.tensor(scaling.val(), dtype=torch.float64), torch.tensor(0), 2000 if dynamic else None)
        self.updater = Updater(self, scale if dynamic or (scaling.val(), scaling.isConst()) != (1, True) else None)
        self.gradients: Tensors | None = None
        """Unless this is None, each step stores its summed gradients here, for the anchors to read."""
        self._scaling = scaling.val()
        self.replace(optimizer)
        self._states: list[Tensors] = []
        for name, weight in weights.items():
            upcast = weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
            state = self._rules[name].initial_state(upcast)
            float16 = {key for key in state if optimizer.options.get(_DTYPES.get(key, "")) is DataType.FLOAT16}
            self._states.append({key: x.half() if key in float16 else x for key, x in state.items()})
        self._graphs = GraphCache(self._update, "the optimizer step", compiler)
        self._bound: BoundFunction | None = None
        self._bound_count = 0

    def state(self) -> Tensors:
        return {
            key + name: x for name, state in zip(self._names, self._states, strict=True) for key, x in state.items()
        }

    def scalars(self) -> dict[str, float]:
        """Return the settings that can be anchored, by the prefix of their tensor name."""
        scalars = {prefixes.LOSS_SCALING: self.updater.scale}
        if "dampening" in self._defaults:
            rate = self._defaults["learningRate"] * (1 - self._defaults["dampening"])
            scalars[prefixes.LEARNING_RATE] = rate / self.updater.scale
            scalars[prefixes.DECAY_FACTOR] = 1 - rate * self._defaults["weightDecay"]
        return scalars

    def replace(self, optimizer: optimizers.Optimizer) -> None:
        """Adopt another optimizer's hyperparameters and keep the state, for `updateOptimizerFromHost`."""
        new = optimizer.fixed_settings()
        for key in self._fixed | new:
            if (old := self._fixed.get(key, "not set")) != (value := new.get(key, "not set")):
                raise popart_exception(f"the new optimizer's {key} is {value}, but the session's is {old}")
        for (key, weight), tensor in self._variables.items():
            tensor.fill_(optimizer.values[key].get(weight or "").val())
        self._defaults = {key: values.default.val() for key, values in optimizer.values.items()}
        # A dynamic loss scale keeps its current value, unless the user has changed `lossScaling`.
        if self.updater.loss_scale is not None and optimizer.getLossScalingVal() != self._scaling:
            self.updater.loss_scale.value.fill_(optimizer.getLossScalingVal())
        self._scaling = optimizer.getLossScalingVal()

    def begin_execution(self, weights: Tensors) -> list[str]:
        self._bound = None
        return self._names

    def step(self, weights: Tensors, gradients: Tensors, unscale: float) -> None:
        if self.gradients is not None:
            self.gradients = dict(gradients)
        # A weight in an If branch that was not taken has no gradient. Use zeros, so that weight decay still applies.
        sums = [gradients[n] if n in gradients else torch.zeros_like(weights[n]) for n in self._names if n in weights]
        # Rebind if the weights changed: another pipeline stage can take one over when it first runs a branch using it.
        if self._bound is None or len(sums) != self._bound_count:
            owned = {index: weights[name] for index, name in enumerate(self._names) if name in weights}
            self._bound = self._graphs.bind(owned)
            self._bound_count = len(owned)
        if sums or self.distributed_norm:
            scale = 1.0 if self.updater.loss_scale is None else torch.full((), 1 / unscale, device=self._device)
            self._bound(sums, scale) if sums else self._update({}, sums, scale)

    def step_shards(self, weights: Tensors, parts: Tensors, gradients: Tensors, unscale: float, shards: Shards) -> None:
        whole, self._states = self._states, [{k: shards.mirror(x) for k, x in state.items()} for state in self._states]
        try:
            self.step(parts, gradients, unscale)
        finally:
            self._states, self._bound = whole, None
        if self.gradients is not None:
            self.gradients = {name: unsharded(gradient) for name, gradient in gradients.items()}

    def repeat_step(self, weights: Tensors, gradients: Tensors) -> None:
        repeatable = self.gradients is None and len(gradients) == len(self._names)
        if repeatable and self._bound and (graph := self._bound.graph):
            graph([*gradients.values()])
        else:
            self.step(weights, gradients, 1.0)

    def slots(self) -> dict[str, list[Tensor]]:
        return {name: list(state.values()) for name, state in zip(self._names, self._states, strict=True)}

    def share_gradients(self, pipeline_group: Group) -> None:
        if self.gradients is not None:
            self.gradients = {name: x for part in pipeline_group.all_gather(self.gradients) for name, x in part.items()}

    def _update(self, weights: dict[int, Tensor], sums: Sequence[Tensor], scale: Any) -> None:
        """Update `weights`, which are keyed by their index in `_names`. This is the function that is traced."""
        weights, states = {index: weight.detach() for index, weight in weights.items()}, self._states
        rules, divisor = list(self._rules.values()), scale * self._divisor
        no_division = isinstance(divisor, float) and divisor == 1
        gradients = {index: x if no_division else x / divisor for index, x in zip(weights, sums, strict=True)}
        working = {index: {key: x.to(gradients[index].dtype) for key, x in states[index].items()} for index in weights}
        unclipped = {i: rules[i].before_clip(weights[i], gradients[i], working[i], scale) for i in weights}
        clipped = {index: x for index, (x, _) in unclipped.items()}
        for group, limit in self._clip_groups:
            members = [index for index in group if index in weights]
            norms = {self._names[i]: torch.linalg.vector_norm(clipped[i]) * unclipped[i][1] for i in members}
            factor = clip_factor(self.global_norm(norms), limit) if group else 1
            for index in members:
                # A Nesterov update uses the gradient as well as the velocity, so both are clipped.
                clipped[index], gradients[index] = clipped[index] * factor, gradients[index] * factor
        for index, weight in weights.items():
            weight.copy_(rules[index].update(weight, clipped[index], gradients[index], working[index], scale))
            for key, tensor in states[index].items():
                tensor.copy_(working[index][key])

    def _hyperparameters(self, optimizer: optimizers.Optimizer, weight: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value_map in optimizer.values.items():
            if (value := value_map.get(weight)).isConst():
                values[key] = value.val()
            else:
                zero = torch.zeros((), dtype=widest_float(self._device), device=self._device)
                values[key] = self._variables.setdefault((key, weight if weight in value_map.specific else None), zero)
        return values

    def _clip_group_indices(self, group: optimizers.ClipNormSettings) -> list[int]:
        for name in group.weightIds or ():
            if name not in self._rules:
                hint = did_you_mean(name, self._names)
                raise popart_exception(f"clip_norm_settings names {name!r}, which is not trained{hint}")
        return [index for index, name in enumerate(self._names) if group.weightIds is None or name in group.weightIds]
