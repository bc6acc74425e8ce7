"""Adapts `torch.optim` optimizers, with their schedulers and gradient clipping, to the engine's `Optimizer`."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.compile import BoundFunction, Compiler, GraphCache
from treadle.engine.core import Tensors, has_grad_hooks, pytree, stored_values, upcast_to_float32, upload
from treadle.engine.distributed import Group, Shards, is_dtensor, unsharded
from treadle.engine.optim.base import Optimizer
from treadle.engine.optim.rules import RULES, ParamGroup
from treadle.engine.optim.schedulers import Schedulers
from treadle.engine.optim.sharded import check_shardable, substituted
from treadle.engine.optim.torch_internals import can_bypass_step, fused_sgd_step
from treadle.errors import InputError, UnsupportedError

_MEMORY_BOUND_WEIGHTS = 200_000


class TorchOptimizer(Optimizer):
    """In a compiled run, a single optimizer that is in `RULES` steps as one graph. Otherwise each one's `step` runs.

    `count_updates` returns the number of updates before the current one.
    """

    def __init__(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        clip_norm: float | None,
        compiler: Compiler,
        count_updates: Callable[[], int],
    ) -> None:
        self.needs_closure = any(map(_needs_closure, optimizers))
        if self.needs_closure and len(optimizers) > 1:
            raise UnsupportedError("an optimizer that takes a closure, such as LBFGS, cannot be combined with another")
        if clip_norm is not None and not clip_norm > 0:
            raise InputError(f"clip_norm={clip_norm!r} is not valid; use a positive number or None")
        self._optimizers = list(optimizers)
        self.schedulers = Schedulers(schedulers, optimizers)
        self._count_updates = count_updates
        self._grad_norm: Tensor | Tensors = torch.tensor(math.nan)
        """The last update's gradient norm, or its gradients if nothing has needed the norm."""
        self._clip_norm = clip_norm
        self._compiler = compiler
        self._names: list[str] = []
        self._graphs = GraphCache(self._apply_rule, "the optimizer step", compiler)
        self._last_settings: object = None
        """The parameter groups' settings at the last step, or None if `repeat_step` cannot rerun that step's graph."""
        self._fused_step: Callable[[list[Tensor]], None] | None = None
        self._groups: dict[int, ParamGroup] = {}
        self._bound: tuple[object, BoundFunction] | None = None
        self._table: tuple[list[list[float]], Tensor] | None = None
        """The rules' scalars, a row for each weight, as lists and as the tensor that the graph takes."""
        for optimizer in optimizers:
            if optimizer.state:
                # Reload the state, which casts it to the weights' device and dtype, as those may just have changed.
                # An earlier trainer may have sharded it, for another plan.
                _load(optimizer, pytree.tree_map_only(Tensor, unsharded, optimizer.state_dict()))

    def begin_execution(self, weights: Tensors) -> list[str]:
        if not self._optimizers:
            raise InputError("training needs an optimizer, but this Trainer was given None")
        names = {id(weight): name for name, weight in weights.items()}
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._groups = {id(weight): group for group in groups for weight in group["params"]}
        self._bound = self._table = self._fused_step = None
        trained = [w for group in groups for w in group["params"] if w.requires_grad]
        for weight in trained:
            if id(weight) not in names:
                raise InputError(
                    f"the optimizer holds a tensor of shape {tuple(weight.shape)} that is not a parameter "
                    "of the model or of a loss module"
                )
        if not trained:
            raise InputError("there is nothing to train: none of the optimizer's weights requires gradients")
        # A hook needs its weight's gradient even if no optimizer here does, as it may step an optimizer of its own.
        trained += [weight for weight in weights.values() if weight.requires_grad and has_grad_hooks(weight)]
        return [*dict.fromkeys(names[id(weight)] for weight in trained)]

    def zero_grad(self) -> None:
        self._grad_norm = torch.tensor(math.nan)
        self._clear_grads()

    def end_execution(self) -> None:
        """Leave the last update's gradients in `.grad`, as a plain loop does, for a callback to read."""
        if self.last_gradients is None:
            return
        (weights, gradients, unscale), self.last_gradients = self.last_gradients, None
        if any(map(is_dtensor, gradients.values())):  # No process has a whole gradient to leave.
            self._grad_norm = unsharded(self._norm(gradients)) * unscale
            return
        gradients = gradients if unscale == 1 else {name: gradient * unscale for name, gradient in gradients.items()}
        self._grad_norm = gradients if self._clip_norm is None else self._norm(gradients)
        for name, gradient in self._clip(gradients).items():
            weights[name].grad = gradient.to(weights[name].dtype)

    def grad_norm(self) -> float:
        if not isinstance(self._grad_norm, Tensor):
            self._grad_norm = self._norm(self._grad_norm)
        return self._grad_norm.item()

    def step(self, weights: Tensors, gradients: Tensors, unscale: float) -> None:
        gradients = {name: gradient for name, gradient in gradients.items() if id(weights[name]) in self._groups}
        self._names, self._last_settings, self._fused_step = list(gradients), None, None
        if (
            gradients
            and self._compiler.active
            and self._compiler.inductor
            and self._has_rule()
            and not (unscale == 1 and self._fused_is_as_fast(gradients))
            and not any(g.is_sparse for g in gradients.values())
        ):
            self._step_compiled([weights[name] for name in gradients], list(gradients.values()), unscale)
            self._step_schedulers()
        else:
            self._set_grads(weights, gradients, unscale)
            with self._fused() as fused:
                for optimizer in self._optimizers:
                    optimizer.step()
            if fused and unscale == 1:
                self._keep_fused_step([weights[name] for name in gradients])
            self._step_schedulers()
            self._clear_grads()
        self.last_gradients = weights, gradients, unscale

    def check_shardable(self) -> None:
        for optimizer in self._optimizers:
            check_shardable(optimizer)

    def step_shards(self, weights: Tensors, parts: Tensors, gradients: Tensors, unscale: float, shards: Shards) -> None:
        with substituted(self._optimizers, {weights[name]: part for name, part in parts.items()}, shards):
            self._set_grads(parts, gradients, unscale)
            for optimizer in self._optimizers:
                optimizer.step()
            self._clear_grads()
        self._step_schedulers()
        self.last_gradients = weights, gradients, unscale

    def repeat_step(self, weights: Tensors, gradients: Tensors) -> None:
        if self._last_settings == self._settings() and self._bound and self._table and (graph := self._bound[1].graph):
            graph([*gradients.values(), self._table[1]])
            self.last_gradients = weights, gradients, 1.0
        elif self._fused_step and self._last_settings == self._settings():
            self._fused_step([*gradients.values()])
            self.last_gradients = weights, gradients, 1.0
        else:
            self.step(weights, gradients, 1.0)

    def step_with_closure(self, weights: Tensors, closure: Callable[[], tuple[Tensor, Tensors]]) -> None:
        def evaluate() -> Any:
            self._clear_grads()
            loss, gradients = closure()
            self._set_grads(weights, gradients, 1.0)
            self.last_gradients = weights, gradients, 1.0
            return loss

        self._optimizers[0].step(evaluate)
        self._step_schedulers()
        self._clear_grads()

    def skip(self) -> None:
        self._step_schedulers()

    def _step_schedulers(self) -> None:
        self.schedulers.after_update(self._count_updates() + 1)

    def keep_owned_state(self, weights: Tensors, owned: Tensors) -> None:
        for optimizer in self._optimizers:
            for name in weights.keys() - owned.keys():
                optimizer.state.pop(weights[name], None)
            for weight in owned.values():
                state = optimizer.state.get(weight, {})
                state |= {key: x.to(weight.device) for key, x in state.items() if isinstance(x, Tensor) and x.ndim}

    def state_dict(self, pipeline_group: Group) -> dict[str, Any]:
        """Return the optimizers' and schedulers' part of a checkpoint, with the state of every pipeline rank."""
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        for saved in states:
            for state in pipeline_group.all_gather(saved["state"]):
                saved["state"] = dict(sorted((saved["state"] | state).items()))
        return {
            "optimizer_class": _one_or_all([type(optimizer).__name__ for optimizer in self._optimizers]),
            "optimizer": _one_or_all(states),
            "scheduler_class": _one_or_all([type(scheduler).__name__ for scheduler in self.schedulers.all]),
            "scheduler": _one_or_all([scheduler.state_dict() for scheduler in self.schedulers.all]),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the optimizers and schedulers, or raise before any change if one does not fit the checkpoint.

        With no optimizer, as for evaluation, any checkpoint fits.
        """
        if not self._optimizers:
            return
        for part, instances in (("optimizer", self._optimizers), ("scheduler", self.schedulers.all)):
            stored, current = saved[f"{part}_class"], _one_or_all([type(each).__name__ for each in instances])
            # A renamed class sets `former_name`, so that checkpoints with its old name still load.
            if stored not in (current, getattr(_one_or_all(instances), "former_name", current)):
                raise InputError(f"the checkpoint's {part} is {stored}, but this trainer's is {current}")
        pairs = list(zip(self._optimizers, as_list(saved["optimizer"]), strict=True))
        for optimizer, state in pairs:
            here, there = ([len(g["params"]) for g in each] for each in (optimizer.param_groups, state["param_groups"]))
            if here != there:
                raise InputError(f"the checkpoint's parameter groups have {there} weights, but the optimizer's {here}")
        for optimizer, state in pairs:
            _load(optimizer, state)
        for scheduler, state in zip(self.schedulers.all, as_list(saved["scheduler"]), strict=True):
            scheduler.load_state_dict(state)

    def is_plain(self) -> bool:
        """Return whether a step runs no user code: no scheduler, step hook or custom optimizer."""
        return not self.schedulers.run_each_update and self._has_rule()

    def _has_rule(self) -> bool:
        optimizers = self._optimizers
        return len(optimizers) == 1 and type(optimizers[0]) in RULES and can_bypass_step(optimizers[0])

    def _fused_is_as_fast(self, gradients: Tensors) -> bool:
        """Return whether the step is bound by memory, so that Inductor cannot beat torch's own fused CPU kernel."""
        plain = self._clip_norm is None and all(map(_may_fuse, self._optimizers[0].param_groups))
        return plain and sum(x.numel() for x in gradients.values() if x.is_cpu) >= _MEMORY_BOUND_WEIGHTS

    @contextmanager
    def _fused(self) -> Iterator[bool]:
        """In a traced run, have torch's own optimizers use their fused CPU kernels."""
        wanted = self._compiler.active and self._has_rule()
        groups = [g for g in self._optimizers[0].param_groups if wanted and _can_fuse(g, self._optimizers[0].state)]
        try:
            for group in groups:
                group["fused"] = True
            yield bool(groups)
        finally:
            for group in groups:
                group["fused"] = None

    def _keep_fused_step(self, weights: list[Tensor]) -> None:
        """Let `repeat_step` call SGD's fused kernel itself, as `step` takes longer than a small model's whole pass."""
        optimizer = self._optimizers[0]
        group, *others = optimizer.param_groups
        if type(optimizer) is torch.optim.SGD and not others and self._clip_norm is None and self.is_plain():
            buffers = [optimizer.state[weight]["momentum_buffer"] for weight in weights] if group["momentum"] else []
            self._fused_step, self._last_settings = fused_sgd_step(group, weights, buffers), self._settings()

    def _clear_grads(self) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    weight.grad = None

    def _set_grads(self, weights: Tensors, gradients: Tensors, unscale: float) -> None:
        if unscale != 1:
            gradients = {name: gradient * unscale for name, gradient in gradients.items()}
        seen = set()
        for name, gradient in self._clip(gradients).items():
            # An optimizer may write to a gradient, so no two weights can share one.
            weights[name].grad = gradient.clone() if id(gradient) in seen else gradient
            seen.add(id(gradient))

    def _step_compiled(self, weights: list[Tensor], gradients: list[Tensor], unscale: float) -> None:
        optimizer, rows, operands, reusable = self._optimizers[0], [], [], not self.schedulers.run_each_update
        prepare, state = RULES[type(optimizer)].prepare, optimizer.state
        settings = self._settings()  # Read first, since user code on the infeed's thread may change them.
        for weight in weights:
            slots, scalars, flags, can_reuse = prepare(self._groups[id(weight)], weight, state[weight])
            reusable &= can_reuse and not any(isinstance(scalar, Tensor) for scalar in scalars)
            rows.append([unscale, *map(float, scalars)])  # A learning rate may be a tensor that is changed in place.
            operands.append((weight, slots, flags, len(scalars)))
        # Rebind if the operands changed: a scheduler may replace a slot or end momentum, or a weight may go unused.
        key = [(id(weight), *map(id, slots), *flags) for weight, slots, flags, _ in operands]
        if self._bound is None or self._bound[0] != key:
            self._bound = key, self._graphs.bind(operands)
        if self._table is None or self._table[0] != rows:
            padded = np.array([*itertools.zip_longest(*rows, fillvalue=0.0)], np.float64).T.copy()
            table = torch.from_numpy(padded).to(weights[0].dtype)
            self._table = rows, upload(table, weights[0].device)
        self._bound[1](gradients, self._table[1])
        self._last_settings = settings if reusable else None

    def _settings(self) -> object:
        return [[*group.values()] for group in self._optimizers[0].param_groups]

    def _apply_rule(
        self,
        operands: Sequence[tuple[Tensor, list[Tensor], list[bool], int]],
        gradients: Sequence[Tensor],
        table: Tensor,
    ) -> None:
        apply = RULES[type(self._optimizers[0])].apply
        clipped = self._clip({name: each * table[0, 0] for name, each in zip(self._names, gradients, strict=True)})
        for index, ((weight, slots, flags, count), gradient) in enumerate(zip(operands, clipped.values(), strict=True)):
            apply(weight.detach(), gradient, slots, table[index, 1 : 1 + count], *flags)

    def _norm(self, gradients: Tensors) -> Tensor:
        return self.global_norm({name: torch.linalg.vector_norm(stored_values(x)) for name, x in gradients.items()})

    def _clip(self, gradients: Tensors) -> Tensors:
        if self._clip_norm is None:
            return gradients
        factor = (self._clip_norm / (self._norm(gradients) + 1e-6)).clamp(max=1)  # As in `clip_grad_norm_`.
        return {name: gradient * factor for name, gradient in gradients.items()}


def as_list(value: Any) -> list[Any]:
    """Return None, one item or several as a list. `_one_or_all` is the inverse."""
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _one_or_all(items: Sequence[Any]) -> Any:
    return list(items) if len(items) > 1 else next(iter(items), None)


def _may_fuse(group: ParamGroup) -> bool:
    return group.get("fused", False) is None and not (
        group["foreach"] or group["differentiable"] or group.get("capturable")
    )


def _can_fuse(group: ParamGroup, state: Any) -> bool:
    stateless = group.get("momentum") == 0
    return _may_fuse(group) and all(
        (stateless or state.get(weight))
        and weight.is_cpu
        and weight.is_floating_point()
        and weight.grad.layout == torch.strided
        and weight.grad.stride() == weight.stride()
        for weight in group["params"]
        if weight.grad is not None
    )


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _load(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    # Upcast 16-bit weights, because `load_state_dict` would otherwise cast their float32 state to 16 bits.
    with upcast_to_float32(weight for group in optimizer.param_groups for weight in group["params"]):
        optimizer.load_state_dict(saved)
    # Restore each slot's memory format: checkpoints and shards are contiguous, but fused optimizers need the weight's.
    for weight, slots in optimizer.state.items():
        for name, value in slots.items() if isinstance(weight, Tensor) and isinstance(slots, dict) else ():
            if type(value) is Tensor and value.ndim and value.shape == weight.shape and not value.is_sparse:
                slots[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
