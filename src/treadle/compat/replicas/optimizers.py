"""Graphcore's optimizer wrappers for custom loops: the mean over replicas, and gradient accumulation."""

from collections.abc import Iterable
from typing import Any

import keras
import torch
from keras.src.trainers.trainer import BaseTrainer

from treadle.compat.names import find, provide
from treadle.compat.patching import ArgumentMap, Function, monkeypatch
from treadle.compat.replicas.collectives import replica_count
from treadle.compat.replicas.gradients import aggregated, sum_over_replicas
from treadle.compat.tape import GradientTape
from treadle.compat.tensors import Variable, convert
from treadle.errors import InputError, UnsupportedError
from treadle.ipu.options import AccumulationOptions, check_int


class _Wrapper:
    """Adds up gradients over the replicas and `steps` calls, and then updates with `opt`, whose attributes it has."""

    _averages_replicas = False

    def __init__(self, opt: Any, name: str | None = None, *, steps: int = 1, averages_steps: bool = False) -> None:
        if not isinstance(opt, (keras.optimizers.Optimizer, _Wrapper)):
            raise InputError(f"{type(self).__name__} wraps a Keras optimizer; found {type(opt).__name__}")
        vars(self).update(_opt=opt, _steps=steps, _averages_steps=averages_steps, _calls=Variable(0), _sums={})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("apply", "stateless_apply"):  # These would bypass the wrapper.
            raise AttributeError(f"{type(self).__name__} has no {name}; use apply_gradients or minimize")
        return getattr(self._opt, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._opt, name, value)

    def minimize(self, loss: Any, var_list: Any, grad_loss: Any = None, name: Any = None, tape: Any = None) -> Any:
        return self.apply_gradients(self._gradients_of(loss, var_list, grad_loss, tape))

    def apply_gradients(self, grads_and_vars: Iterable[Any], global_step: Any = None, name: Any = None) -> Any:
        pairs = [(convert(gradient), variable) for gradient, variable in grads_and_vars if gradient is not None]
        divisor = replica_count(type(self).__name__) if self._averages_replicas else 1
        with torch.no_grad():
            # Summing at every call keeps the replicas' accumulators equal, whatever runs between two calls.
            totals = sum_over_replicas([gradient for gradient, _ in pairs])
            pairs = [(convert(total) / divisor, variable) for total, (_, variable) in zip(totals, pairs, strict=True)]
            if self._steps == 1 or (pairs := self._accumulate(pairs)):
                with aggregated():
                    self._opt.apply_gradients(pairs)
                if global_step is not None:
                    global_step.assign_add(1)
        return self.iterations

    def _gradients_of(self, loss: Any, var_list: Any, grad_loss: Any, tape: GradientTape | None) -> Any:
        return self._opt._gradients_of(loss, var_list, grad_loss, tape)

    def _accumulate(self, pairs: list[Any]) -> list[Any]:
        """Return the accumulated gradients with their variables at every `steps`th call, and otherwise nothing."""
        for gradient, variable in pairs:
            if id(variable) not in self._sums:
                zeros = torch.zeros_like(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
                self._sums[id(variable)] = Variable(zeros, trainable=False), variable
            self._sums[id(variable)][0].assign_add(gradient)
        if int(self._calls.assign_add(1)) < self._steps:
            return []
        divisor = self._steps if self._averages_steps else 1
        pairs = [(convert(total / divisor, variable.dtype), variable) for total, variable in self._sums.values()]
        for state in (self._calls, *(total for total, _ in self._sums.values())):
            state.assign(torch.zeros_like(state.value))
        return pairs


class CrossReplicaOptimizer(_Wrapper):
    _averages_replicas = True

    def __init__(self, opt: Any, name: str | None = None) -> None:
        super().__init__(opt, name)


class GradientAccumulationOptimizerV2(_Wrapper):
    def __init__(
        self, opt: Any, num_mini_batches: int, dtype: Any = None, reduction_method: Any = "sum", name: str | None = None
    ) -> None:
        steps = check_int(num_mini_batches, "num_mini_batches", minimum=1)
        averaged = AccumulationOptions().updated(steps, reduction_method, dtype).averaged
        super().__init__(opt, name, steps=steps, averages_steps=averaged)


class CrossReplicaGradientAccumulationOptimizerV2(GradientAccumulationOptimizerV2):
    _averages_replicas = True


class GradientAccumulationOptimizer(GradientAccumulationOptimizerV2):
    """Graphcore's first version steps `opt` with zeros between updates, which it makes harmless only for SGD."""

    def __init__(
        self, opt: Any, num_mini_batches: int, verify_usage: bool = True, dtype: Any = None, name: str | None = None
    ) -> None:
        if not isinstance(opt, keras.optimizers.SGD):
            own = type(self).__name__
            raise UnsupportedError(f"{own} supports only SGD, not {type(opt).__name__}; use {own}V2")
        super().__init__(opt, num_mini_batches, dtype=dtype, name=name)


class CrossReplicaGradientAccumulationOptimizer(GradientAccumulationOptimizer):
    _averages_replicas = True


_HINTS = ("offload_weight_update_variables", "replicated_optimizer_state_sharding")
ArgumentMap(order=("opt", "num_mini_batches", *_HINTS, "dtype", "reduction_method", "name"), hints=_HINTS).patch(
    GradientAccumulationOptimizerV2
)

_IPU = "tensorflow.python.ipu"
_CLASSES_BY_MODULE: dict[str, list[type]] = {
    "cross_replica_optimizer": [CrossReplicaOptimizer],
    "gradient_accumulation_optimizer": [
        *(GradientAccumulationOptimizer, CrossReplicaGradientAccumulationOptimizer),
        *(GradientAccumulationOptimizerV2, CrossReplicaGradientAccumulationOptimizerV2),
    ],
}
for _module, _classes in _CLASSES_BY_MODULE.items():
    for _class in _classes:
        provide(_class, f"{_IPU}.optimizers.{_class.__name__}", f"{_IPU}.optimizers.{_module}.{_class.__name__}")
    provide(find(f"{_IPU}.optimizers.{_module}"), f"{_IPU}.{_module}")
for _module in ("keras.ipu.optimizers", f"{_IPU}.keras.optimizers"):
    provide(CrossReplicaOptimizer, f"{_module}.CrossReplicaOptimizer")
    provide(GradientAccumulationOptimizerV2, f"{_module}.GradientAccumulationOptimizer")


@monkeypatch(BaseTrainer, "compile")
def _refuse_wrappers(compile: Function, self: Any, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
    if isinstance(optimizer, _Wrapper):
        raise UnsupportedError(
            f"{type(optimizer).__name__} works only in a custom loop; for `fit`, compile with the optimizer inside it, "
            "and use set_gradient_accumulation_options or gradient_transformers"
        )
    compile(self, optimizer, *args, **kwargs)
