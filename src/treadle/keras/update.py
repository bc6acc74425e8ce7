"""Adapts a Keras optimizer to the engine's `Optimizer`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import torch
from torch import Tensor

from treadle.engine.compile import Compiler, GraphCache, StockGuards
from treadle.engine.core import Guarded, Tensors
from treadle.engine.distributed import Shards
from treadle.engine.optim import LossScale, Optimizer, Updater, clip_factor
from treadle.engine.plan import Plan
from treadle.errors import InputError
from treadle.keras import precision
from treadle.keras.program import KerasProgram


def make_updater(optimizer: Any, program: KerasProgram, plan: Plan, compiler: Compiler) -> Updater:
    """Wrap a built optimizer. The engine does the loss scaling, and keeps a dynamic scale in Keras's variables."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        if plan.loss_scale not in (None, "dynamic"):
            raise InputError(
                f"the plan has loss_scale={plan.loss_scale}, but the optimizer is a LossScaleOptimizer; "
                "`compile` adds one to a mixed_float16 model unless auto_scale_loss=False"
            )
        variables = optimizer.dynamic_scale.value, optimizer.step_counter.value
        growth = getattr(optimizer, "scale_growth", {})
        scale = LossScale(*variables, optimizer.dynamic_growth_steps, **growth)
        return Updater(KerasOptimizer(optimizer.inner_optimizer, program, compiler), scale)
    factor = optimizer.loss_scale_factor
    if None not in (factor, plan.loss_scale) and factor != plan.loss_scale:
        raise InputError(f"the plan has loss_scale={plan.loss_scale!r}, but the optimizer loss_scale_factor={factor}")
    setting = plan.loss_scale if factor is None else factor
    return Updater(KerasOptimizer(optimizer, program, compiler), LossScale.from_plan(setting))


class KerasOptimizer(Optimizer):
    """Runs the optimizer's own `apply`, with its clipping, decay and constraints, as a compiled graph if possible."""

    def __init__(self, optimizer: Any, program: KerasProgram, compiler: Compiler) -> None:
        self._optimizer = optimizer
        self._program = program
        self._compiler = compiler
        self._trained: dict[str, Any] = {}
        self._guards = StockGuards(self._guarded)
        self._graphs = GraphCache(self._apply_to, "the optimizer step", compiler, self._guards, optional=True)
        self._apply_bound = self._graphs.bind()
        self._slot_dtype = torch.float32
        self._convert_slots()

    def begin_execution(self, weights: Tensors) -> list[str]:
        self._trained = {name: self._program.variables[name] for name in weights}
        self._optimizer._check_variables_are_known(self._trained.values())
        self._apply_bound = self._graphs.bind([variable._value for variable in self._variables()])
        if not weights:
            warnings.warn("The model does not have any trainable weights.", stacklevel=1)
        return list(weights)

    def is_plain(self) -> bool:
        return isinstance(self._optimizer._learning_rate, keras.Variable) and not self._guards.snapshot().unknown

    def step(self, weights: Tensors, gradients: Tensors, unscale: float) -> None:
        optimizer = self._optimizer
        if self.distributed_norm is not None:
            self._trained = {name: self._program.variables[name] for name in weights}
            if not weights:  # This rank owns no weights, but must join the norm's all-reduce and count the step.
                self._clip([], [])
                optimizer._iterations.assign_add(1)  # The learning rate schedule and the RNG keys depend on this count.
        if not self._trained:
            return
        ordered = [gradients.get(name) for name in self._trained]
        if unscale != 1:
            ordered = [None if gradient is None else gradient * unscale for gradient in ordered]
        if not self._compiler.active:
            self._apply(ordered)
            return
        # A learning rate schedule runs on the host, where it can branch. The graph takes the rate as a tensor.
        scheduled = not isinstance(optimizer._learning_rate, keras.Variable)
        self._apply_bound(ordered, keras.ops.convert_to_tensor(optimizer.learning_rate) if scheduled else None)

    def step_shards(self, weights: Tensors, parts: Tensors, gradients: Tensors, unscale: float, shards: Shards) -> None:
        pairs = [(self._trained[name], part) for name, part in parts.items()]
        pairs += [(slot, shards.mirror(slot._value)) for slot in self._optimizer.variables if slot._value.ndim]
        with ExitStack() as stack:
            for variable, value in pairs:
                stack.enter_context(_override(variable, "_value", value))
                vars(variable)["_direct_assign"] = value.copy_  # Keras's own would split the value by its own layout.
                stack.callback(vars(variable).pop, "_direct_assign")
            self.step(weights, gradients, unscale)

    def repeat_step(self, weights: Tensors, gradients: Tensors) -> None:
        # A schedule may return a different dtype each time, so use `step`, which checks the graph's input dtypes.
        graph, guard = self._apply_bound.graph, self._apply_bound.guard
        if graph and isinstance(self._optimizer._learning_rate, keras.Variable) and (guard is None or guard()):
            graph([*gradients.values()])
        else:
            self.step(weights, gradients, 1.0)

    def _apply(self, gradients: Sequence[Tensor | None]) -> None:
        optimizer, variables = self._optimizer, list(self._trained.values())
        with torch.no_grad(), precision.float64_mode(self._slot_dtype), ExitStack() as stack:
            stack.enter_context(_override(optimizer, "loss_scale_factor", None))
            # Hide the 16-bit dtype so Keras does not round: the engine upcast these weights, and rounds them later.
            for variable in (v for v in variables if v._dtype in ("float16", "bfloat16")):
                stack.enter_context(_override(variable, "_dtype", precision.dtype_name(variable._value.dtype)))
            if self.distributed_norm is not None and optimizer.global_clipnorm:
                names = [name for name, gradient in zip(self._trained, gradients, strict=True) if gradient is not None]
                vars(optimizer)["_clip_gradients"] = partial(self._clip, names)
                stack.callback(vars(optimizer).pop, "_clip_gradients")
            optimizer.apply(gradients, variables)

    def _clip(self, names: Sequence[str], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Apply Keras's `global_clipnorm` over the gradients of all processes."""
        if not (limit := self._optimizer.global_clipnorm):
            return gradients
        norm = self.global_norm({name: gradient.norm() for name, gradient in zip(names, gradients, strict=True)})
        return [gradient * clip_factor(norm, limit) for gradient in gradients]

    def slots(self) -> dict[str, list[Tensor]]:
        """Return each weight's state tensors, found in the optimizer's lists that have one entry per weight."""
        optimizer = self._optimizer
        unassigned, variables = {id(slot): slot for slot in optimizer.variables}, optimizer._trainable_variables
        lists = [x for x in vars(optimizer).values() if isinstance(x, list) and x is not optimizer._variables]
        names = {id(variable): name for name, variable in self._program.variables.items()}
        slots = {
            names[id(variable)]: [unassigned.pop(id(slot))._value for slot in row if id(slot) in unassigned]
            for variable, *row in zip(variables, *(x for x in lists if len(x) == len(variables)), strict=True)
            if id(variable) in names
        }
        return slots | {"": [slot._value for slot in unassigned.values()]}

    def _apply_to(self, tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], rate: Tensor | None) -> None:
        """The function that is traced: `optimizer.apply`, with `tensors` in place of the variables' values."""
        optimizer, scope = self._optimizer, _InPlaceScope()
        scope.state_mapping = dict(zip(map(id, self._variables()), map(Tensor.detach, tensors), strict=True))
        with scope, _override(optimizer, "_learning_rate", optimizer._learning_rate if rate is None else rate):
            self._apply(gradients)

    def _variables(self) -> list[Any]:
        return [*self._optimizer._trainable_variables, *self._optimizer.variables]

    def _guarded(self) -> list[Guarded]:
        """The optimizer holds the model's variables, and they hold their constraints."""
        return [Guarded("optimizer", self._optimizer, {"_learning_rate"}.__contains__)]

    def _convert_slots(self) -> None:
        """Give each optimizer state tensor its weight's device and memory format, and a dtype of at least float32."""
        weights = {variable.shape: variable.value for variable in self._optimizer._trainable_variables}
        for weight in weights.values():
            self._slot_dtype = torch.promote_types(self._slot_dtype, weight.dtype)
        for slot in self._optimizer.variables:
            value = slot.value
            if value.is_floating_point() and (value.ndim or value.itemsize < 4):
                precision.cast_variable(slot, precision.dtype_name(self._slot_dtype))
            if value.ndim and slot.shape in weights:
                value.data = torch.empty_like(weights[slot.shape], dtype=value.dtype).copy_(value.data)
            elif weights:
                value.data = value.data.to(next(iter(weights.values())).device)


class _InPlaceScope(keras.StatelessScope):
    """A scope that assigns in place, so that an earlier `variable.value` sees the update, as outside a scope."""

    def add_update(self, update: tuple[Any, Tensor]) -> None:
        variable, value = update
        if id(variable) not in self.state_mapping:
            raise RuntimeError("the optimizer assigns to a variable that is not one of its own")
        self.state_mapping[id(variable)].copy_(value)


@contextmanager
def _override(owner: Any, name: str, value: Any) -> Iterator[None]:
    before, vars(owner)[name] = vars(owner)[name], value
    try:
        yield
    finally:
        vars(owner)[name] = before
