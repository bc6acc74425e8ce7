"""Adapts a `torch.optim` optimizer, with its scheduler and gradient clipping, to the engine's `Optimizer`."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from treadle.engine.compile import BoundFunction, Compiler, GraphCache
from treadle.engine.core import Tensors, stored_values, upcast_to_float32
from treadle.engine.optim.base import Optimizer
from treadle.engine.optim.rules import RULES, ParamGroup
from treadle.engine.optim.torch_internals import can_bypass_step, mark_stepped
from treadle.errors import InputError


class TorchOptimizer(Optimizer):
    """In a compiled run, an optimizer that is in `RULES` steps as one graph. Otherwise its own `step` runs."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        scheduler: LRScheduler | None,
        clip_norm: float | None,
        compiler: Compiler,
    ) -> None:
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise InputError(f"{type(optimizer).__name__} is not supported: it needs several passes per update")
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError("ReduceLROnPlateau needs a metric; leave it out, and step it after `evaluate`")
        if scheduler is not None and getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise InputError("the scheduler belongs to another optimizer; build it on the one that is being trained")
        if clip_norm is not None and not clip_norm > 0:
            raise InputError(f"clip_norm={clip_norm!r} is not valid; use a positive number or None")
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._clip_norm = clip_norm
        self._compiler = compiler
        self._names: list[str] = []
        self._graphs = GraphCache(self._apply_rule, "the optimizer step", compiler)
        self._last_settings: object = None
        """The parameter groups' settings at the last step, or None if `repeat_step` cannot rerun that step's graph."""
        self._groups: dict[int, ParamGroup] = {}
        self._bound: tuple[object, BoundFunction] | None = None
        self._table: tuple[list[list[float]], Tensor] | None = None
        """The rules' scalars, a row for each weight, as lists and as the tensor that the graph takes."""
        if scheduler is not None:
            mark_stepped(optimizer)
        if optimizer.state:
            # Reload the state, which casts it to the weights' device and dtype, because those may just have changed.
            self._load(optimizer.state_dict())

    def begin_execution(self, weights: Tensors) -> list[str]:
        names = {id(weight): name for name, weight in weights.items()}
        self._groups = {id(weight): group for group in self._optimizer.param_groups for weight in group["params"]}
        self._bound = self._table = None
        trained = [w for group in self._optimizer.param_groups for w in group["params"] if w.requires_grad]
        for weight in trained:
            if id(weight) not in names:
                raise InputError(
                    f"the optimizer holds a tensor of shape {tuple(weight.shape)} that is not a parameter "
                    "of the model or of a loss module"
                )
        if not trained:
            raise InputError("there is nothing to train: none of the optimizer's weights requires gradients")
        return [names[id(weight)] for weight in trained]

    def step(self, weights: Tensors, gradients: Tensors, unscale: float) -> None:
        params = [weights[name] for name in gradients]
        self._names, self._last_settings = list(gradients), None
        if params and self._compiler.active and self._has_rule() and not any(g.is_sparse for g in gradients.values()):
            self._step_compiled(params, list(gradients.values()), unscale)
        else:
            self._step_eager(params, list(gradients.values()), unscale)
        if self._scheduler is not None:
            self._scheduler.step()

    def repeat_step(self, weights: Tensors, gradients: Tensors) -> None:
        if self._last_settings == self._settings() and self._bound and self._table and (graph := self._bound[1].graph):
            graph([*gradients.values(), self._table[1]])
        else:
            self.step(weights, gradients, 1.0)

    def skip(self) -> None:
        if self._scheduler is not None:
            self._scheduler.step()

    def keep_owned_state(self, weights: Tensors, owned: Tensors) -> None:
        for name in weights.keys() - owned.keys():
            self._optimizer.state.pop(weights[name], None)
        for weight in owned.values():
            state = self._optimizer.state.get(weight, {})
            state |= {key: x.to(weight.device) for key, x in state.items() if isinstance(x, Tensor) and x.ndim}

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer_class": type(self._optimizer).__name__,
            "optimizer": self._optimizer.state_dict(),
            "scheduler_class": self._scheduler and type(self._scheduler).__name__,
            "scheduler": self._scheduler and self._scheduler.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the optimizer and the scheduler, or raise before any change if either is of another class."""
        for part, instance in (("optimizer", self._optimizer), ("scheduler", self._scheduler)):
            stored, current = saved[f"{part}_class"], instance and type(instance).__name__
            # A renamed class sets `former_name`, so that checkpoints with its old name still load.
            if stored not in (current, getattr(instance, "former_name", current)):
                raise InputError(f"the checkpoint's {part} is {stored}, but this trainer's is {current}")
        self._load(saved["optimizer"])
        # Restore each slot's memory format: checkpoints are contiguous, but fused optimizers need the weight's.
        for weight, state in self._optimizer.state.items():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.ndim and value.shape == weight.shape:
                    state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(saved["scheduler"])

    def _load(self, saved: dict[str, Any]) -> None:
        # Upcast 16-bit weights, because `load_state_dict` would otherwise cast their float32 state to 16 bits.
        with upcast_to_float32(weight for group in self._optimizer.param_groups for weight in group["params"]):
            self._optimizer.load_state_dict(saved)

    def is_plain(self) -> bool:
        """Return whether a step runs no user code: no scheduler, step hook or custom optimizer."""
        return self._scheduler is None and self._has_rule()

    def _has_rule(self) -> bool:
        return type(self._optimizer) in RULES and can_bypass_step(self._optimizer)

    def _step_eager(self, weights: list[Tensor], gradients: list[Tensor], unscale: float) -> None:
        if unscale != 1:
            gradients = [gradient * unscale for gradient in gradients]
        self._optimizer.zero_grad()
        seen = set()
        for weight, gradient in zip(weights, self._clip(gradients), strict=True):
            # An optimizer may write to a gradient, so no two weights can share one.
            weight.grad = gradient.clone() if id(gradient) in seen else gradient
            seen.add(id(gradient))
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _step_compiled(self, weights: list[Tensor], gradients: list[Tensor], unscale: float) -> None:
        optimizer, rows, operands, reusable = self._optimizer, [], [], self._scheduler is None
        prepare, state = RULES[type(optimizer)].prepare, optimizer.state
        settings = self._settings()  # Read first, since user code on the infeed's thread may change them.
        for weight in weights:
            slots, scalars, flags, can_reuse = prepare(self._groups[id(weight)], weight, state[weight])
            reusable &= can_reuse and not any(isinstance(scalar, Tensor) for scalar in scalars)
            rows.append([unscale, *map(float, scalars)])  # A learning rate may be a tensor that is changed in place.
            operands.append((weight, slots, flags))
        # Rebind if the operands changed: a scheduler may replace a slot or end momentum, or a weight may go unused.
        key = [(id(weight), *map(id, slots), *flags) for weight, slots, flags in operands]
        if self._bound is None or self._bound[0] != key:
            self._bound = key, self._graphs.bind(operands)
        if self._table is None or self._table[0] != rows:
            table = torch.from_numpy(np.array(rows, np.float64)).to(weights[0].dtype)
            self._table = rows, table.to(weights[0].device, non_blocking=True)
        self._bound[1](gradients, self._table[1])
        self._last_settings = settings if reusable else None

    def _settings(self) -> object:
        return [[*group.values()] for group in self._optimizer.param_groups]

    def _apply_rule(
        self, operands: Sequence[tuple[Tensor, list[Tensor], list[bool]]], gradients: Sequence[Tensor], table: Tensor
    ) -> None:
        apply = RULES[type(self._optimizer)].apply
        gradients = self._clip([gradient * table[0, 0] for gradient in gradients])
        for index, ((weight, slots, flags), gradient) in enumerate(zip(operands, gradients, strict=True)):
            apply(weight.detach(), gradient, slots, table[index, 1:], *flags)

    def _clip(self, gradients: list[Tensor]) -> list[Tensor]:
        if self._clip_norm is None:
            return gradients
        norms = map(torch.linalg.vector_norm, map(stored_values, gradients))
        norm = self.global_norm(dict(zip(self._names, norms, strict=True)))
        factor = (self._clip_norm / (norm + 1e-6)).clamp(max=1)  # As in `torch.nn.utils.clip_grad_norm_`.
        return [gradient * factor for gradient in gradients]
