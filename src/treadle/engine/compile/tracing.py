"""Traces a function of tensors with `make_fx`, and raises if the graph would not behave like the function."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from treadle.engine.compile import torch_internals
from treadle.engine.compile.kernels import decompositions
from treadle.engine.compile.stock import PLAIN, PLAIN_TENSORS
from treadle.engine.compile.torch_internals import pytree
from treadle.engine.core import TorchDispatchMode, map_tensors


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


class SymbolicSizes(NamedTuple):
    fakes: dict[int, Tensor]
    """The trace's inputs that have symbolic sizes, by their position."""

    def guard(self) -> Callable[[Sequence[Tensor]], bool]:
        """Return a test of all that tracing and compiling have assumed about the sizes of the graph's inputs."""
        holds, positions = torch_internals.shape_guard(list(self.fakes.values())), list(self.fakes)
        return lambda tensors: holds([tensors[index] for index in positions])


class Trace(NamedTuple):
    module: torch.fx.GraphModule
    """Takes the arguments' tensors and then `captured_tensors`, and returns the results' tensors."""
    captured_tensors: list[Tensor]
    results: list[TreeTemplate]
    sizes: SymbolicSizes | None


def trace(
    function: Callable[..., Sequence[Any]],
    arguments: Sequence[Any],
    axes: Mapping[int, tuple[list[int], list[int]]],
    *,
    inductor: bool,
    frozen: bool = False,
) -> Trace:
    """Trace a function that returns a sequence of pytrees.

    Args:
        axes: By the `id` of a tensor: its axes that get symbolic sizes, and those of them that are known to vary.
        inductor: Whether Inductor may compile the graph.
        frozen: Whether the function may capture weights, since it computes no gradients.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    given, results = TreeTemplate(arguments), list[TreeTemplate]()

    def flat(*tensors: Tensor) -> list[Tensor]:
        with _ForbidRealComputation():
            outputs = function(*given(tensors))
        for leaf in pytree.tree_leaves(outputs):
            if not (isinstance(leaf, (Tensor, *PLAIN)) or callable(leaf)):  # It could hide a tensor or a symbolic size.
                raise RuntimeError(f"it returns a {type(leaf).__name__}")
        results[:] = map(TreeTemplate, outputs)
        return tensors_in(outputs)

    mode = torch_internals.fake_tensor_mode(symbolic=bool(axes))
    tensors = tensors_in(arguments)
    symbolic = {index: axes[id(tensor)] for index, tensor in enumerate(tensors) if id(tensor) in axes}
    fakes = [
        torch_internals.to_fake(mode, empty_like_strided(tensor), symbolic[index][0] if index in symbolic else ())
        for index, tensor in enumerate(tensors)
    ]
    dispatcher = torch_internals.python_dispatcher() if axes else nullcontext()
    with _forbid_host_rng(), _forbid_data_assignment(fakes), mode, dispatcher:
        module = make_fx(flat, decompositions(symbolic=bool(axes), inductor=inductor))(*fakes)
    sizes = [fakes[index].shape[axis] for index, (_, varying) in symbolic.items() for axis in varying]
    if axes and all(map(torch_internals.is_specialized, sizes)):
        raise RuntimeError("it uses the sizes that vary as Python numbers")
    symbolic_sizes = SymbolicSizes({index: fakes[index] for index in symbolic}) if axes else None
    return Trace(module, _lift_captured_tensors(module, frozen), results, symbolic_sizes)


def infer_result(function: Callable[[], Any]) -> Any:
    """Return a result of the right structure and shapes, without computing it. Its tensors take no memory."""
    with torch_internals.quiet(), torch_internals.fake_tensor_mode():
        result = function()

    def stand_in(fake: Tensor) -> Tensor:
        return (
            torch.zeros((), dtype=fake.dtype, device=fake.device).expand(fake.shape).requires_grad_(fake.requires_grad)
        )

    return map_tensors(stand_in, result)


def flatten_with_signature(arguments: Sequence[Any]) -> tuple[list[Tensor], object]:
    """Return the arguments' tensors, and their signature: structure, plain values, shapes, strides and dtypes."""
    leaves, structure = pytree.tree_flatten(arguments)
    tensors = []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            leaves[index] = leaf.shape, leaf.stride(), leaf.dtype
    return tensors, (structure, leaves)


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


def _lift_captured_tensors(module: torch.fx.GraphModule, frozen: bool) -> list[Tensor]:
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
        if value.requires_grad and not frozen:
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


class _ForbidRealComputation(TorchDispatchMode):
    """Raises where fake mode would use the data of a real tensor, which the function has from a closure or attribute.

    A value that is read, as in `Dropout(p=tensor)`, would be baked in. `count.add_(1)` would really add one.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]) in PLAIN_TENSORS:
            if torch.Tag.data_dependent_output in getattr(func, "tags", ()):
                raise RuntimeError(torch_internals.DATA_DEPENDENT)
            if torch_internals.is_mutating(func) and all(type(x) in PLAIN_TENSORS for x in tensors_in(args)):
                raise RuntimeError("it counts in a tensor that is not a persistent buffer")
        return func(*args, **kwargs or {})


@contextmanager
def _forbid_data_assignment(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Raise if the block assigns to a tensor's `data`, which a trace does not see."""
    before = [tensor.untyped_storage() for tensor in tensors]
    yield
    if any(tensor.untyped_storage() is not storage for tensor, storage in zip(tensors, before, strict=True)):
        raise RuntimeError("it assigns to the .data of a weight or buffer")


@contextmanager
def _forbid_host_rng() -> Iterator[None]:
    """Raise if the block draws from the generator of Python or NumPy, as a few Keras layers do. A graph would not."""

    def states() -> object:
        return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]

    before = states()
    yield
    if states() != before:
        raise RuntimeError("it draws random numbers from Python or NumPy")
