"""A PopART optimizer on the engine."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popart import names, optimizers
from popart.enums import DataType
from popart.errors import popart_exception, require
from popart.rules import RULES
from treadle.engine.compile import BoundFunction, Compiler, GraphCache
from treadle.engine.core import Tensors
from treadle.engine.distributed import Group
from treadle.engine.optim import LossScale, Optimizer, Updater
from treadle.errors import nearest

log = logging.getLogger("treadle")
_TYPES = {names.ACCL: "accl1_type", names.ACCL1: "accl1_type", names.ACCL2: "accl2_type", names.ACCL3: "accl3_type"}


class SessionOptimizer(Optimizer):
    """Gets the sum of an update's gradients, and divides it by `divisor`."""

    def __init__(
        self,
        given: optimizers.Optimizer,
        weights: Tensors,
        device: torch.device,
        divisor: int,
        *,
        dynamic: bool,
        compiler: Compiler,
    ) -> None:
        require("optimizer", given, optimizers.Optimizer)
        for name in given.values["learningRate"].specific.keys() - weights.keys():
            log.warning("the optimizer has values for %r, which is not trained%s", name, nearest(name, weights))
        self._fixed, self._names, self._divisor = given.fixed(), list(weights), divisor
        self._device = device
        self._variables: dict[tuple[str, str | None], Tensor] = {}
        self._rules = {
            name: RULES[str(self._fixed["class"])](self._values(given, name), given.choices) for name in weights
        }
        self._groups = [(self._members(group), group.maxNorm) for group in given.clip_norm_settings]
        scaling = given.lossScaling()
        scale = LossScale(torch.tensor(scaling.val(), dtype=torch.float64), torch.tensor(0), 2000 if dynamic else None)
        self.updater = Updater(self, scale if dynamic or (scaling.val(), scaling.isConst()) != (1, True) else None)
        self.gradients: Tensors | None = None
        """If this is not None, each update leaves the sums that it was given here."""
        self._scaling = scaling.val()
        self.replace(given)
        self._states: list[Tensors] = []
        for name, weight in weights.items():
            state = self._rules[name].start(weight.detach().to(torch.promote_types(weight.dtype, torch.float32)))
            narrow = {key for key in state if given.choices.get(_TYPES.get(key, "")) is DataType.FLOAT16}
            self._states.append({key: x.half() if key in narrow else x for key, x in state.items()})
        self._apply = GraphCache(self._update, "the optimizer step", compiler)
        self._bound: BoundFunction | None = None
        self._bound_count = 0

    def state(self) -> Tensors:
        return {
            key + name: x for name, state in zip(self._names, self._states, strict=True) for key, x in state.items()
        }

    def scalars(self) -> dict[str, float]:
        """Return the settings that can be anchored, by prefix."""
        scalars = {names.LOSS_SCALING: self.updater.scale}
        if "dampening" in self._defaults:
            rate = self._defaults["learningRate"] * (1 - self._defaults["dampening"])
            scalars[names.LEARNING_RATE] = rate / self.updater.scale
            scalars[names.DECAY_FACTOR] = 1 - rate * self._defaults["weightDecay"]
        return scalars

    def replace(self, given: optimizers.Optimizer) -> None:
        """Take another optimizer's values, and keep the state."""
        new = given.fixed()
        for key in self._fixed | new:
            if (old := self._fixed.get(key, "not set")) != new.get(key, "not set"):
                raise popart_exception(
                    f"the new optimizer's {key} is {new.get(key, 'not set')}, but the session's is {old}"
                )
        for (key, weight), tensor in self._variables.items():
            tensor.fill_(given.values[key].get(weight or "").val())
        self._defaults = {key: values.default.val() for key, values in given.values.items()}
        # An automatic scale is left where it has got to, unless the user sets another.
        if self.updater.loss_scale is not None and given.getLossScalingVal() != self._scaling:
            self.updater.loss_scale.value.fill_(given.getLossScalingVal())
        self._scaling = given.getLossScalingVal()

    def begin_execution(self, weights: Tensors) -> list[str]:
        self._bound = None
        return self._names

    def step(self, weights: Tensors, gradients: Tensors, unscale: float) -> None:
        if self.gradients is not None:
            self.gradients = dict(gradients)
        # A weight in a branch that was not taken has no gradient, but still decays.
        sums = [gradients[n] if n in gradients else torch.zeros_like(weights[n]) for n in self._names if n in weights]
        # In a pipeline, this process's weights become fewer as branches are taken for the first time.
        if self._bound is None or len(sums) != self._bound_count:
            own = {index: weights[name] for index, name in enumerate(self._names) if name in weights}
            self._bound = self._apply.bind(own)
            self._bound_count = len(own)
        if sums or self.joint_norm:
            scale = 1.0 if self.updater.loss_scale is None else torch.full((), 1 / unscale, device=self._device)
            self._bound(sums, scale) if sums else self._update({}, sums, scale)

    def repeat_step(self, weights: Tensors, gradients: Tensors) -> None:
        usual = self.gradients is None and len(gradients) == len(self._names)
        if usual and self._bound and (graph := self._bound.graph):
            graph([*gradients.values()])
        else:
            self.step(weights, gradients, 1.0)

    def slots(self) -> dict[str, list[Tensor]]:
        return {name: list(state.values()) for name, state in zip(self._names, self._states, strict=True)}

    def share_gradients(self, chain: Group) -> None:
        if self.gradients is not None:
            self.gradients = {name: x for part in chain.all_gather(self.gradients) for name, x in part.items()}

    def _update(self, weights: dict[int, Tensor], sums: Sequence[Tensor], scale: Any) -> None:
        """`weights` are by their place among all of the session's."""
        weights, states = {index: weight.detach() for index, weight in weights.items()}, self._states
        rules, divisor = list(self._rules.values()), scale * self._divisor
        plain = isinstance(divisor, float) and divisor == 1
        gradients = {index: x if plain else x / divisor for index, x in zip(weights, sums, strict=True)}
        new = {index: {key: x.to(gradients[index].dtype) for key, x in states[index].items()} for index in weights}
        halves = {index: rules[index].clipped(x, gradients[index], new[index], scale) for index, x in weights.items()}
        clipped = {index: x for index, (x, _) in halves.items()}
        for group, limit in self._groups:
            members = [index for index in group if index in weights]
            norms = {
                self._names[index]: torch.linalg.vector_norm(clipped[index]) * halves[index][1] for index in members
            }
            factor = limit / self.norm(norms).clamp(min=limit) if group else 1
            for index in members:
                # Nesterov's step has the gradient in it besides the velocity.
                clipped[index], gradients[index] = clipped[index] * factor, gradients[index] * factor
        for index, weight in weights.items():
            weight.copy_(rules[index].moved(weight, clipped[index], gradients[index], new[index], scale))
            for key, tensor in states[index].items():
                tensor.copy_(new[index][key])

    def _values(self, given: optimizers.Optimizer, weight: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, each in given.values.items():
            if (value := each.get(weight)).isConst():
                values[key] = value.val()
            else:
                place = key, weight if weight in each.specific else None
                values[key] = self._variables.setdefault(
                    place, torch.zeros((), dtype=torch.float64, device=self._device)
                )
        return values

    def _members(self, group: optimizers.ClipNormSettings) -> list[int]:
        for name in group.weightIds or ():
            if name not in self._rules:
                raise popart_exception(
                    f"clip_norm_settings names {name!r}, which is not trained{nearest(name, self._names)}"
                )
        return [index for index, name in enumerate(self._names) if group.weightIds is None or name in group.weightIds]
