"""`ModuleProgram`, the `Program` for a `torch.nn.Module`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, singledispatch
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engine.core import Frame, Guarded, KeyedRNG, Program, Stage, Tensors, make_key, map_tensors
from treadle.engine.nn import torch_internals
from treadle.engine.nn.channels_last import ChannelsLast
from treadle.engine.nn.modes import in_mode, with_train_overrides
from treadle.engine.nn.split import SplitModule
from treadle.errors import InputError

# Where a tensor is registered: a module's dict of parameters or buffers, and the key. Tied tensors have several slots.
_Slot = tuple[dict[str, Any], str]


class ModuleProgram(Program):
    """Runs a module's own `forward` with a frame's tensors swapped in.

    If the loss is a module, its tensors are included with the prefix `loss_fn`, so that they are trained and saved.
    The outfeed can request a submodule's output by the submodule's name.
    """

    def __init__(self, model: nn.Module, loss_fn: object) -> None:
        if hasattr(model, "stateless_call"):
            raise TypeError("this is a Keras model; use treadle.keras.accelerate, or pass treadle.keras.lower(model)")
        self._roots = {"": model} | ({"loss_fn": loss_fn} if isinstance(loss_fn, nn.Module) else {})
        self._dtype = torch.float32
        self._structure: object = None
        self.names = self._paths = list[str]()
        self.refresh()

    def refresh(self) -> bool:
        self._modules = {
            path: module for name, root in self._roots.items() for path, module in root.named_modules(prefix=name)
        }
        self._weight_slots = self._find_slots(torch_internals.parameter_table)
        self._state_slots = self._find_slots(torch_internals.buffer_table)
        # Compare by `id`, and keep each object alive so that a new one cannot reuse its `id`.
        parts = [(name, id(part), part) for name, part in (*self._modules.items(), *self.weights().items())]
        previous, self._structure = self._structure, (parts, list(self._state_slots))
        if previous == self._structure:
            return False
        self._channels_last = ChannelsLast(self._modules.values())
        self._may_nest = any(getattr(module, "use_nested_tensor", False) for module in self._modules.values())
        self._paths[:] = [path for path, _ in self._roots[""].named_modules() if path]
        return True

    def mode(self, training: bool) -> AbstractContextManager[None]:
        model = self._roots[""]
        return with_train_overrides(model) if training and model.training else self._mode(training)

    def _mode(self, training: bool) -> AbstractContextManager[None]:
        """Training never switches the loss, which may hold a frozen teacher."""
        return in_mode([self._roots[""]] if training else [*self._roots.values()], training)

    def make_stages(self, splits: Sequence[str]) -> list[Stage]:
        if not splits:
            return [self._run_whole]
        return [SplitModule(self._roots[""], splits, self._run_whole)] * (len(splits) + 1)

    def layer_names(self, inputs: Any) -> list[str]:
        """Return the model's children in call order, with containers such as `Sequential` replaced by their members."""
        containers, called = (nn.Sequential, nn.ModuleList, nn.ModuleDict), dict[str, None]()
        expanded = {""}
        for path in self._paths:
            if path.rpartition(".")[0] in expanded and isinstance(self._modules[path], containers):
                expanded.add(path)
        frame = Frame(self.weights(), self.state(), {}, True, KeyedRNG(make_key(0)))
        with ExitStack() as stack, torch.no_grad(), self.bind(frame), frame.rng:
            for path in self._paths:
                if path.rpartition(".")[0] in expanded and path not in expanded:
                    note = partial(lambda path, *_: called.update({path: None}), path)
                    stack.enter_context(self._modules[path].register_forward_pre_hook(note))
            self._run_whole(map_tensors(Tensor.clone, inputs), frame)
        return list(called) or ["the model"]

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        for name, weight in self.weights().items():
            if isinstance(weight, nn.UninitializedParameter):
                raise InputError(f"{name} has no shape yet; call the model once before training it")
            if weight.dtype == torch.float64 != dtype:
                raise InputError(f"{name} is float64; use precision='64.64', or call model.float() first")
        self._dtype = dtype
        _move(self._roots[""], device, dtype)
        if "loss_fn" in self._roots:
            _move(self._roots["loss_fn"], device, torch.promote_types(dtype, torch.float32))

    def weights(self) -> Tensors:
        return _read(self._weight_slots)

    def state(self) -> Tensors:
        return _read(self._state_slots)

    def guarded(self) -> list[Guarded]:
        is_cache = torch_internals.RNN_CACHES.__contains__
        return [Guarded(path, module, is_cache) for path, module in self._modules.items()]

    def module_call(self, inputs: Any) -> Callable[[], Any]:
        return partial(call, self._roots[""], self._prepare(inputs))

    @contextmanager
    def bind(self, frame: Frame) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._mode(frame.training))
            stack.callback(_write, self._weight_slots, self.weights())
            stack.callback(_write, self._state_slots, self.state())
            _write(self._weight_slots, frame.weights)
            _write(self._state_slots, {name: tensor.clone() for name, tensor in frame.state.items()})
            stack.enter_context(self._channels_last.around_pass(frame))
            if self._may_nest and not frame.training and type(frame.rng.key) is not Tensor:
                raise RuntimeError(
                    "nn.TransformerEncoder may use nested tensors, which zero the padding, but not in a trace"
                )
            self._add_hooks(frame, stack)
            yield
            frame.new_state = self.state()

    def _add_hooks(self, frame: Frame, stack: ExitStack) -> None:
        for name in frame.requested:
            stack.enter_context(self._modules[name].register_forward_hook(partial(_record_output, frame, name)))
        if frame.checks:
            stack.enter_context(frame.checks.on_modules({self._modules[name]: name for name in self.names}))

    def _run_whole(self, inputs: Any, frame: Frame) -> Any:
        return _checked(self._channels_last.run(partial(call, self._roots[""]), self._prepare(inputs)), frame)

    def _prepare(self, inputs: Any) -> Any:
        if self._dtype != torch.float16:
            return inputs
        return map_tensors(lambda x: x.half() if x.is_floating_point() else x, inputs)

    def _find_slots(self, table_of: Callable[[nn.Module], dict[str, Any]]) -> dict[str, list[_Slot]]:
        names: dict[int, str] = {}
        slots: dict[str, list[_Slot]] = {}
        for path, module in self._modules.items():
            table = table_of(module)
            for key, tensor in table.items():
                if tensor is not None and torch_internals.is_persistent(module, key):
                    name = names.setdefault(id(tensor), f"{path}.{key}".lstrip("."))
                    slots.setdefault(name, []).append((table, key))
        return slots


@singledispatch
def program_for(model: nn.Module, loss_fn: object) -> Program:
    """Return the `Program` for a module. Front ends register other programs for their own module subclasses."""
    return ModuleProgram(model, loss_fn)


def call(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    if not isinstance(inputs, (tuple, list)):
        return model(inputs)
    try:
        return model(*inputs)
    except TypeError as error:
        error.add_note(f"The {len(inputs)} items of a batch's inputs are the model's arguments; leave any target out.")
        raise


def _checked(output: Any, frame: Frame) -> Any:
    if frame.checks:
        frame.checks.after("the model", output)
    return output


def _move(root: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move and cast a module. Batch norms stay in float32, since a running variance soon overflows float16.

    So do their weights, because torch's kernels accept float16 inputs but need weights and statistics of one dtype.
    """
    dtypes: dict[Tensor | None, torch.dtype] = {}
    for norm in (module for module in root.modules() if isinstance(module, torch_internals.BatchNorm)):
        for tensor in (*norm.parameters(recurse=False), *norm.buffers(recurse=False)):
            dtypes[tensor] = dtypes[tensor.grad] = torch.promote_types(dtype, torch.float32)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtypes.get(tensor, dtype) if tensor.is_floating_point() else None)

    torch_internals.convert_tensors(root, convert)


def _read(slots: Mapping[str, list[_Slot]]) -> Tensors:
    return {name: table[key] for name, ((table, key), *_) in slots.items()}


def _write(slots: Mapping[str, list[_Slot]], tensors: Tensors) -> None:
    for name, aliases in slots.items():
        for table, key in aliases:
            table[key] = tensors[name]


def _record_output(frame: Frame, name: str, module: nn.Module, inputs: object, output: object) -> None:
    if not isinstance(output, Tensor):
        raise InputError(f"the outfeed takes tensors, but {name} returns a {type(output).__name__}")
    frame.named[name] = output.clone()  # Cloned, because the next layer may change it in place.
