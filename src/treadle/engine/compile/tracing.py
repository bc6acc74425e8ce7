"""Traces a function of tensors into a graph, and refuses one that a graph would get wrong."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _cxx_pytree as pytree

from treadle.engine.compile import guards
from treadle.engine.compile.kernels import DECOMPOSITIONS
from treadle.engine.core import Guarded


class Nest:
    """The form of a nest. Called with tensors, it puts them in the places of the original's."""

    def __init__(self, value: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(value)
        self._places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.tensors = len(self._places)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if self.tensors == len(self._leaves):
            return self._structure.unflatten(tensors)
        leaves: list[Any] = self._leaves.copy()
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        return self._structure.unflatten(leaves)


class Trace(NamedTuple):
    module: torch.fx.GraphModule
    """Takes the arguments' tensors and then `outside`, and returns the results' tensors."""
    captured_tensors: list[Tensor]
    results: list[Nest]


def trace(function: Callable[..., Sequence[Any]], arguments: Sequence[Any], guarded: Iterable[Guarded]) -> Trace:
    """Trace a function that returns a sequence of nests."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    given, results = Nest(arguments), list[Nest]()

    def flat(*tensors: Tensor) -> list[Tensor]:
        made = function(*given(tensors))
        results[:] = map(Nest, made)
        return tensors_in(made)

    # Fake tensors have no values, so code that branches on one raises instead of being traced one way.
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    tensors = tensors_in(arguments)
    if any(tensor._backward_hooks for tensor in tensors):
        raise RuntimeError("a weight has a gradient hook")
    fakes = [mode.from_tensor(empty_like_strided(tensor)) for tensor in tensors]
    with guards.forbid_mutation(guarded), _no_host_randomness(), _same_storage(fakes), mode:
        module = make_fx(flat, DECOMPOSITIONS)(*fakes)
    return Trace(module, _lift_outside_tensors(module), results)


def separate_outputs(module: torch.fx.GraphModule) -> None:
    """Copy each output that shares memory with an input or another output, so that no caller has views to rebuild."""

    def memory(node: torch.fx.Node) -> object:
        return StorageWeakRef(node.meta["val"].untyped_storage())

    graph = module.graph
    output, taken = graph.output_node(), set(map(memory, graph.find_nodes(op="placeholder")))
    results: list[Any] = pytree.tree_leaves(output.args[0])
    for place, node in enumerate(results):
        if memory(node) in taken:
            with graph.inserting_before(output):
                results[place] = graph.call_function(torch.ops.aten.clone.default, (node,))
            results[place].meta["val"] = node.meta["val"].clone()
        taken.add(memory(node))
    output.args = (results,)
    module.recompile()


def inputs_read(graph: torch.fx.Graph) -> list[bool]:
    """Return for each input whether a result or an effect depends on it."""
    live: set[torch.fx.Node] = set()
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.users) or (node.op != "placeholder" and node.is_impure()):
            live.add(node)
    return [node in live for node in graph.find_nodes(op="placeholder")]


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def empty_like_strided(tensor: Tensor) -> Tensor:
    """Return a tensor of the same form that shares memory with no other, so no graph relies on sharing."""
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return blank.requires_grad_(tensor.requires_grad)


def _lift_outside_tensors(module: torch.fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that the function reached by itself, such as class weights, into inputs.

    As constants they would be copied into the compiled code, and a later change to them would be missed.
    """
    graph = module.graph
    last = graph.find_nodes(op="placeholder")[-1]
    inputs: dict[int, tuple[Tensor, torch.fx.Node]] = {}
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(module, str(node.target))
        if isinstance(value, torch.Generator):
            raise RuntimeError("it draws from a torch.Generator of its own")
        literal = any(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if literal or not isinstance(value, Tensor):
            continue
        if value.requires_grad:
            raise RuntimeError("it uses a weight through a reference kept outside the model")
        if id(value) not in inputs:
            with graph.inserting_after(last):
                last = graph.placeholder(f"outside_{len(inputs)}")
            last.meta = node.meta
            inputs[id(value)] = value, last
        node.replace_all_uses_with(inputs[id(value)][1])
        graph.erase_node(node)
    for name in {name for name, _ in module.named_buffers()} - {n.target for n in graph.find_nodes(op="get_attr")}:
        delattr(module, name)
    module.recompile()
    return [tensor for tensor, _ in inputs.values()]


@contextmanager
def _same_storage(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Raise if the block assigns to a tensor's `data`, which a trace does not see."""
    before = [tensor.untyped_storage() for tensor in tensors]
    yield
    if any(tensor.untyped_storage() is not storage for tensor, storage in zip(tensors, before, strict=True)):
        raise RuntimeError("it assigns to the .data of a weight or buffer")


@contextmanager
def _no_host_randomness() -> Iterator[None]:
    """Raise if the block draws from the global generator of Python or NumPy: a graph would repeat the draw."""

    def states() -> object:
        return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]

    before = states()
    yield
    if states() != before:
        raise RuntimeError("it draws random numbers from Python or NumPy")
