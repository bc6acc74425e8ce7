"""Captures a function of tensors as a graph, and compiles it with Inductor."""

import gc
import logging
import os
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import platformdirs
import torch
from torch import Tensor
from torch.utils import _cxx_pytree as pytree

from treadle.engine import watch
from treadle.engine.kernels import DECOMPOSITIONS, rewrite
from treadle.engine.program import Restart
from treadle.engine.watch import Watched

log = logging.getLogger("treadle")

MAX_GRAPHS = 4
"""Compilations of one function. Data whose shape keeps changing would otherwise compile for ever."""

# Front ends choose the layout. Inductor would take any 4-D tensor for NCHW, and transpose Keras's NHWC ones.
_INDUCTOR_OPTIONS: dict[str, Any] = {"layout_optimization": False}
# By default it wakes a thread for 512 elements, which takes longer than the work.
_INDUCTOR_OPTIONS["cpp.min_chunk_size"] = 4096


@dataclass
class Compiler:
    """Whether a loop's captured functions compile. After a failure none does, so one line is logged."""

    wanted: bool = False
    failed: bool = False
    busy: bool = False
    pause_others: Callable[[], None] = lambda: None
    """Waits until no other thread of the run is working, so that what a trace sees happen is its own doing."""

    @property
    def active(self) -> bool:
        return self.wanted and not self.failed


class Captured:
    """A function that runs compiled while its compiler is active, and as it is otherwise.

    Arguments and results are nests of tensors and plain values. Each combination of tensor shapes, plain
    values and `watched` values gets a graph of its own. If it cannot be compiled, neither are the
    compiler's other functions, unless this one is `optional`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        description: str,
        compiler: Compiler,
        watched: Callable[[], Iterable[Watched]] = list,
        *,
        optional: bool = False,
    ) -> None:
        self._function = function
        self._description = description
        self._compiler = compiler
        self._watched = watched
        self._optional = optional
        self._settings: object = None
        self._graphs: list[tuple[object, Callable[[list[Tensor]], Any]]] = []
        self._open = True

    @property
    def has_graph(self) -> bool:
        return bool(self._graphs)

    def look_again(self, settings: object = None) -> None:
        """Note that the user's code has run, and may have changed a watched value. A caller may have the `settings`."""
        self._settings = settings

    def __call__(self, *arguments: Any) -> Any:
        if not (self._compiler.active and (self._open or self._graphs)):
            return self._function(*arguments)
        if self._settings is None:
            self._settings = watch.settings(self._watched())
        leaves, structure = pytree.tree_flatten(arguments)
        tensors, forms = [], list(leaves)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                forms[index] = leaf.shape, leaf.stride(), leaf.dtype, not leaf._backward_hooks
        signature = (structure, forms, self._settings)
        graph = next((graph for known, graph in self._graphs if known == signature), None)
        if graph is None and self._open:
            graph = self._try_to_compile(leaves, structure)
            if graph is not None:
                self._graphs.append((signature, graph))
                gc.collect()  # The compiler leaves large cycles, and the step is about to need the memory.
        return self._function(*arguments) if graph is None else graph(tensors)

    def _try_to_compile(self, leaves: list[Any], structure: Any) -> Callable[[list[Tensor]], Any] | None:
        if len(self._graphs) == MAX_GRAPHS:
            log.warning(
                "%s has %d compiled forms; with other shapes or Python values it runs uncompiled",
                self._description,
                MAX_GRAPHS,
            )
            self._open = False
            return None
        try:
            self._compiler.busy = True
            log.info("compiling %s", self._description)
            with _quiet():
                return self._compile(leaves, structure)
        except Restart:
            raise
        except Exception as error:
            # If the fault is the model's, running it as it is raises the real error.
            log.warning("%s runs uncompiled: %s", self._description, _reason(error))
            log.debug("the compiler's error", exc_info=True)
            self._open = False
            self._compiler.failed = not self._optional
            return None
        finally:
            self._compiler.busy = False

    def _compile(self, leaves: list[Any], structure: Any) -> Callable[[list[Tensor]], Any]:
        module, outside, (rebuild,) = self._trace(lambda *arguments: (self._function(*arguments),), leaves, structure)
        compiled = compile_graph(module, [*(leaf for leaf in leaves if isinstance(leaf, Tensor)), *outside])
        return lambda tensors: rebuild(compiled(*tensors, *outside))

    def _trace(
        self, function: Callable[..., Sequence[Any]], leaves: list[Any], structure: Any
    ) -> tuple[torch.fx.GraphModule, list[Tensor], list["_Nest"]]:
        """Return the graph, the tensors that it takes after the arguments', and the form of each of the results."""
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx

        results: list[tuple[list[Any], Any]] = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            results[:] = map(pytree.tree_flatten, function(*structure.unflatten(_refill(leaves, tensors))))
            return [leaf for result, _ in results for leaf in result if isinstance(leaf, Tensor)]

        # Fake tensors have no values, so code that branches on one raises instead of being traced one way.
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(tensor._backward_hooks for tensor in tensors):
            raise RuntimeError("a weight has a gradient hook")
        fakes = [mode.from_tensor(stand_in(tensor)) for tensor in tensors]
        self._compiler.pause_others()
        with watch.unchanged(self._watched()), _no_host_randomness(), _same_storage(fakes), mode:
            module = make_fx(flat, DECOMPOSITIONS)(*fakes)
        return module, _lift_outside_tensors(module), [_Nest(*result) for result in results]


@dataclass(frozen=True)
class _Nest:
    """Called with new tensors, it puts them in the places of its own."""

    leaves: list[Any]
    structure: Any

    @property
    def tensors(self) -> int:
        return sum(isinstance(leaf, Tensor) for leaf in self.leaves)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        return self.structure.unflatten(_refill(self.leaves, tensors))


def compile_graph(module: torch.fx.GraphModule, inputs: Iterable[Tensor]) -> Callable[..., Any]:
    from torch._inductor import standalone_compile

    _use_lasting_cache()
    rewrite(module)
    with torch.no_grad():
        examples: list[Any] = [stand_in(tensor).detach() for tensor in inputs]
        options = {"config_patches": _INDUCTOR_OPTIONS}
        compiled = standalone_compile(module, examples, dynamic_shapes="from_example_inputs", options=options)

    def run(*tensors: Tensor) -> Any:
        with torch.no_grad():
            return compiled(*tensors)

    return run


def stand_in(tensor: Tensor) -> Tensor:
    """Return a tensor of the same form that shares memory with no other, so no graph relies on sharing."""
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return blank.requires_grad_(tensor.requires_grad)


def _refill(leaves: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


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


def _use_lasting_cache() -> None:
    """Keep Inductor's output in the user's cache folder. Its own default is a temporary one."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch writes its default into this variable on import, so being set does not mean being chosen.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(platformdirs.user_cache_path("treadle") / "inductor")


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the warnings and the logged tracebacks of torch's internals."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = disabled


def _reason(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    if "DataDependent" in text or "DynamicOutputShape" in text or "_local_scalar_dense" in text:
        return "its control flow or shapes depend on the values of tensors"
    if "InvalidCxxCompiler" in text:
        return "no C++ compiler was found; install g++, or set CXX"
    return (str(error).strip() or type(error).__name__).splitlines()[0]
