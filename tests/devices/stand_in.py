"""A stand-in for a GPU: a device of its own type, "standin", whose kernels are the CPU's.

It is as strict as CUDA and MPS together. It refuses operands on two devices, NumPy's view of its tensors, float64, and
generators. Inside `no_waiting`, it also fails on whatever would make the host wait for a GPU. Its tensors are plain
ones, and its backward passes run on a thread of their own, as a GPU's do.

It takes torch's PrivateUse1 dispatch key for the rest of the process, so only a script may call `install`.
"""

import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
calls = Counter()
"""How often each operator has run on the device."""

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COMPOSITES = aten.copy_.default, aten.convolution.default, aten.convolution_backward.default
_TAKE_HOST_SCALARS = aten.fill_, aten.masked_fill_, aten.index_put_, aten._index_put_impl_
_INDEXING = aten.index, aten.index_put_, aten._index_put_impl_
_libraries, _watchers = [], []


class HostWaited(AssertionError):
    pass


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def install():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    parts = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    for op in {*_COMPOSITES, *(getattr(getattr(aten, name), overload or "default") for name, _, overload in parts)}:
        kernels.impl(op, partial(op.redispatch, _CPU) if op.is_view else partial(_run, op), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # So that `weight.data = ...` moves it, as for CUDA and MPS.
        kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend((kernels, others))


@contextmanager
def no_waiting():
    """Raise at the end of the block if the host waited for the device in it, except on the infeed's thread."""
    _watchers.append(waits := Counter())
    try:
        yield
    finally:
        _watchers.pop()
    if waits:
        raise HostWaited("".join(f"\n{count} times: {where}" for where, count in waits.items()))


def _note_wait(cause):
    if _watchers and not threading.current_thread().name.startswith("treadle-infeed"):
        frames = [f for f in traceback.extract_stack() if f.filename != __file__ and "/torch/" not in f.filename]
        _watchers[-1][" < ".join([cause, *(f"{f.filename.split('/')[-1]}:{f.lineno}" for f in frames[:-6:-1])])] += 1


def _check(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_host = [x for x in tensors if x.is_cpu]
    if op is aten.copy_.default:
        if args[0].is_cpu:
            _note_wait("a copy to the host")
        elif on_host and not (args[2] if len(args) > 2 else kwargs.get("non_blocking")):
            _note_wait("a blocking copy to the device")
        return
    if op.overloadpacket in _INDEXING:
        indices = [x for x in args[1] if x is not None]
        if any(x.is_cpu or x.dtype == torch.bool for x in indices):
            _note_wait("indexing by a mask, or by indices on the host")
        on_host = [x for x in on_host if not any(x is index for index in indices)]
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}:
        _note_wait(str(op))
    takes_scalars = torch.Tag.pointwise in op.tags or op.overloadpacket in _TAKE_HOST_SCALARS
    written = kwargs.get("out", args[0] if op._schema.is_mutable else None)
    if any(x.ndim or not takes_scalars or x is written for x in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got some on the CPU")
    if kwargs.get("generator"):
        raise RuntimeError(f"{op} got a generator of the CPU")


def _run(op, *args, **kwargs):
    if op.overloadpacket is aten.set_:
        return op.redispatch(_CPU, *args, **kwargs)
    with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
        _check(op, args, kwargs)
        calls[op] += 1
        originals = {}

        def on_host(tensor):
            view = tensor if tensor.is_cpu else _point(torch.empty(0, dtype=tensor.dtype), tensor, _memory(tensor))
            originals[id(view)] = tensor, view, _layout(view)
            return view

        args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))
        result = op(*_with_tensors_for_numbers(op, args), **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        for tensor, view, layout in originals.values():
            if not tensor.is_cpu and _layout(view) != layout:  # The operator has resized it.
                _on_device(view, tensor)
        return tree_map_only(
            torch.Tensor, lambda x: originals[id(x)][0] if id(x) in originals else _on_device(x), result
        )


def _with_tensors_for_numbers(op, args):
    """A kernel in Python gets the scalar of `x & 1` as a number, which only the arithmetic operators take back."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args
    is_wrapped = [
        isinstance(x, (int, float)) and str(each.type) == "Tensor"
        for x, each in zip(args, op._schema.arguments, strict=False)
    ]
    like = next((x for x in args if isinstance(x, torch.Tensor)), None)
    return [
        torch.tensor(x, dtype=torch.result_type(like, x)) if w else x for x, w in zip(args, is_wrapped, strict=True)
    ]


def _layout(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _memory(tensor):
    return tensor.untyped_storage().memory


def _point(tensor, like, storage):
    set_storage = aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(_CPU, tensor, storage, like.storage_offset(), like.shape, like.stride())


def _on_device(host, tensor=None):
    """Return a tensor of the device that shares the memory of `host`."""
    if host.dtype == torch.float64:
        raise TypeError(f"{NAME} has no float64, as MPS has none")
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor, host, storage)
