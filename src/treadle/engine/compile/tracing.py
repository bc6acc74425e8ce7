"""Traces a function of tensors with `make_fx`, and raises if the graph would not behave like the function."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from treadle.engine.compile import guards
from treadle.engine.compile.kernels import DECOMPOSITIONS
from treadle.engine.compile.torch_internals import fake_tensor_mode, has_gradient_hook, pytree
from treadle.engine.core import Guarded


class TreeTemplate:
    """A pytree with its tensors taken out. Calling it with tensors rebuilds the tree around them."""

    def __init__(self, value: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(value)
        self._tensor_indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.tensors = len(self._tensor_indices)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if self.tensors == len(self._leaves):
            return self._structure.unflatten(tensors)
        leaves: list[Any] = self._leaves.copy()
        for index, tensor in zip(self._tensor_indices, tensors, strict=True):
            leaves[index] = tensor
        return self._structure.unflatten(leaves)


class Trace(NamedTuple):
    module: torch.fx.GraphModule
    """Takes the arguments' tensors and then `captured_tensors`, and returns the results' tensors."""
    captured_tensors: list[Tensor]
    results: list[TreeTemplate]


def trace(function: Callable[..., Sequence[Any]], arguments: Sequence[Any], guarded: Iterable[Guarded]) -> Trace:
    """Trace a function that returns a sequence of pytrees."""
    from torch.fx.experimental.proxy_tensor import make_fx

    given, results = TreeTemplate(arguments), list[TreeTemplate]()

    def flat(*tensors: Tensor) -> list[Tensor]:
        outputs = function(*given(tensors))
        results[:] = map(TreeTemplate, outputs)
        return tensors_in(outputs)

    mode = fake_tensor_mode()
    tensors = tensors_in(arguments)
    if any(map(has_gradient_hook, tensors)):
        raise RuntimeError("a weight has a gradient hook")
    fakes = [mode.from_tensor(empty_like_strided(tensor)) for tensor in tensors]
    with guards.forbid_mutation(guarded), _forbid_host_rng(), _forbid_data_assignment(fakes), mode:
        module = make_fx(flat, DECOMPOSITIONS)(*fakes)
    return Trace(module, _lift_captured_tensors(module), results)


def separate_outputs(module: torch.fx.GraphModule) -> None:
    """Clone each output that aliases an input or another output, so that AOTAutograd has no views to rebuild."""

    def memory(node: torch.fx.Node) -> object:
        return StorageWeakRef(node.meta["val"].untyped_storage())

    graph = module.graph
    output, taken = graph.output_node(), set(map(memory, graph.find_nodes(op="placeholder")))
    results: list[Any] = pytree.tree_leaves(output.args[0])
    for index, node in enumerate(results):
        if memory(node) in taken:
            with graph.inserting_before(output):
                results[index] = graph.call_function(torch.ops.aten.clone.default, (node,))
            results[index].meta["val"] = node.meta["val"].clone()
        taken.add(memory(node))
    output.args = (results,)
    module.recompile()


def find_used_inputs(graph: torch.fx.Graph) -> list[bool]:
    """Return for each input whether a result or an effect depends on it."""
    live: set[torch.fx.Node] = set()
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.users) or (node.op != "placeholder" and node.is_impure()):
            live.add(node)
    return [node in live for node in graph.find_nodes(op="placeholder")]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def empty_like_strided(tensor: Tensor) -> Tensor:
    """Like `empty_like`, with exact strides and `requires_grad`. As trace inputs, such tensors never alias."""
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return empty.requires_grad_(tensor.requires_grad)


def _lift_captured_tensors(module: torch.fx.GraphModule) -> list[Tensor]:
    """Turn tensors from closures, globals and attributes, such as class weights, into inputs of the graph.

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
def _forbid_data_assignment(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Raise if the block assigns to a tensor's `data`, which a trace does not see."""
    before = [tensor.untyped_storage() for tensor in tensors]
    yield
    if any(tensor.untyped_storage() is not storage for tensor, storage in zip(tensors, before, strict=True)):
        raise RuntimeError("it assigns to the .data of a weight or buffer")


@contextmanager
def _forbid_host_rng() -> Iterator[None]:
    """Raise if the block draws from the global generator of Python or NumPy: a graph would repeat the draw."""

    def states() -> object:
        return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]

    before = states()
    yield
    if states() != before:
        raise RuntimeError("it draws random numbers from Python or NumPy")
