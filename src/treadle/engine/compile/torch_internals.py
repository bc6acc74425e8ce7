"""The private parts of torch that tracing and compiling use.

Most are imported on use, inside `GraphCache`'s attempt to compile. So if a torch version lacks one, only that attempt
fails, and the function runs uncompiled.
"""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import platformdirs
import torch
from torch import Tensor, fx, nn

try:
    from torch.utils import _cxx_pytree as pytree
except ImportError:
    from treadle.engine.core import pytree  # type: ignore[no-redef]

__all__ = ["pytree"]

DATA_DEPENDENT = "its control flow or shapes depend on the values of tensors"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_TABLES = ("_parameters", "_buffers", "_modules", *_HOOKS)
"""The dicts of a module that its call reads."""

_DYNAMO_SETTINGS = {
    # Guard on the value of each number, where Dynamo would make it an input of its graph.
    "specialize_int": True,
    "specialize_float": True,
    # Keep the guards that Dynamo leaves out for speed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_numpy_random_stream": True,  # Makes Dynamo refuse `np.random`, where it would use torch's generator.
    "allow_rnn": True,
    "suppress_errors": False,
    "recompile_limit": sys.maxsize,  # `policy.History` sets the limit.
    "accumulated_recompile_limit": sys.maxsize,
    "automatic_dynamic_local_pgo": False,
}


def global_module_hooks() -> tuple[dict[int, Any], ...]:
    return tuple(getattr(nn.modules.module, f"_global{table}") for table in _HOOKS)


def refresh_rnn_weights(modules: Iterable[object]) -> None:
    """Update each RNN's list of its weights, which still holds a trace's fake tensors. Its next call would do that."""
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module._update_flat_weights()


def is_mutating(operator: object) -> bool:
    return isinstance(operator, torch._ops.OpOverload) and operator._schema.is_mutable


def fake_tensor_mode(*, symbolic: bool = False) -> Any:
    """Return the mode to trace in. Its tensors have no values, so a data-dependent branch raises and isn't baked in."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    sizes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False) if symbolic else None
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=sizes, static_shapes=True)


def to_fake(mode: Any, tensor: Tensor, symbolic_axes: Sequence[int]) -> Tensor:
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    if not symbolic_axes:
        return mode.from_tensor(tensor)
    kinds = [DimDynamic.DYNAMIC if axis in symbolic_axes else DimDynamic.STATIC for axis in range(tensor.ndim)]
    return mode.from_tensor(tensor, static_shapes=False, symbolic_context=StatelessSymbolicContext(kinds))


def python_dispatcher() -> AbstractContextManager[object]:
    """Return the context in which operators take their Python decompositions, which keep sizes symbolic."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def is_specialized(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or not size.node.expr.free_symbols


def shape_guard(fakes: Sequence[Any]) -> Callable[[Sequence[Tensor]], bool]:
    """Return a test of whether real tensors meet the guards that `fakes` have gathered on their sizes and strides."""
    sizes = fakes[0].fake_mode.shape_env
    code = compile(sizes.produce_guards_expression(fakes, ignore_static=False) or "True", "<shape guard>", "eval")
    return lambda tensors: sizes.evaluate_guards_expression(code, tensors)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def known_cause(error: BaseException) -> str | None:
    """Return a plain reason for a failure to compile, if the exception's chain shows one of the two usual causes."""
    kinds = {type(cause).__name__ for cause in causes(error)}
    if kinds & {"DataDependentOutputException", "DynamicOutputShapeException", "GuardOnDataDependentSymNode"}:
        return DATA_DEPENDENT
    return "no C++ compiler was found; install g++, or set CXX" if "InvalidCxxCompiler" in kinds else None


def dynamo_run_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` such that it uses Dynamo's cache, but runs eagerly where Dynamo would trace."""
    from torch._dynamo import run

    return run(function)


@contextmanager
def dynamo_tracing() -> Iterator[None]:
    """Have Dynamo guard all that it can, and note the `lru_cache`s that it skips, for `dynamo_facts`."""
    from torch._dynamo import config
    from torch._dynamo.variables.functions import WrapperUserFunctionVariable as Wrapper

    call = Wrapper.call_function

    def noting_caches(variable: Any, translator: Any, *arguments: Any) -> Any:
        if hasattr(variable.wrapper_obj, "cache_info"):
            vars(translator.output).setdefault("cached_functions", []).append(variable.wrapper_obj)
        return call(variable, translator, *arguments)

    # transformers adds these methods to loggers. Each logs only once, which it still does when `make_fx` calls it.
    once = {getattr(logging.Logger, name) for name in ("warning_once", "info_once") if hasattr(logging.Logger, name)}
    with (
        config.patch(_DYNAMO_SETTINGS | {"ignore_logger_methods": once}),
        patch.object(Wrapper, "call_function", noting_caches),
    ):
        yield


class DynamoFacts(NamedTuple):
    """What the code does besides the operations in Dynamo's graph."""

    objects: list[object]
    """The objects, dicts and lists that it reads."""
    assigned: list[tuple[object, str, object]]
    """(object, attribute, value) for each constant that it assigns to an object that existed before."""
    changed: list[str]
    """Names each other change to such an object."""
    draws_random: bool
    has_backward_hook: bool
    cached_functions: list[Any]
    traced_code: list[CodeType]


def dynamo_facts() -> DynamoFacts:
    """Call this from a Dynamo backend."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

    output: Any = InstructionTranslator.current_tx().output
    effects, read, assigned, changed = output.side_effects, [], [], []
    objects = {id(item): item for item in effects.keepalive}
    for identity, variable in effects.id_to_variable.items():
        if not isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting)):
            continue
        read.append(item := objects[identity])
        if effects.is_modified(variable):
            stores = effects.store_attr_mutations.get(variable, {})
            if not stores or isinstance(item, (dict, list, set)):
                changed.append(variable.source.name.rpartition(".")[2])
            for name, value in stores.items():
                if value.is_python_constant():
                    assigned.append((item, name, value.as_python_constant()))
                else:
                    changed.append(name)
    hooks = bool(effects.tensor_hooks or output.backward_state)
    cached = vars(output).get("cached_functions", [])
    traced_code = output.tracing_context.traced_code
    return DynamoFacts(read, assigned, changed, bool(output.random_calls), hooks, cached, traced_code)


def dynamo_reason(error: Exception) -> str:
    """Return one line on why Dynamo gave up, with the place in the user's code."""
    what = getattr(error, "gb_type", None) or (str(error).strip() or type(error).__name__).splitlines()[0]
    if what == "Data-dependent branching":
        return DATA_DEPENDENT
    place = "".join(f" at {frame.filename}:{frame.lineno}" for frame in (getattr(error, "real_stack", None) or ())[-1:])
    return known_cause(error) or f"Dynamo cannot trace it{place}: {what}"


def is_from_numpy(placeholder: fx.Node) -> bool:
    from torch._dynamo.source import NumpyTensorSource

    return isinstance(placeholder.meta["grapharg"].source, NumpyTensorSource)


def kind_of_call(node: fx.Node) -> Literal["torch", "sets data", "numpy", "nonstrict", "opaque"]:
    """Classify a node of Dynamo's graph. "opaque" is a custom operator, or a function marked `allow_in_graph`."""
    target: Any = node.target
    if node.op not in ("call_function", "call_module"):
        return "torch"
    name = str(getattr(target, "__name__", ""))
    module = str(
        getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    )
    if target is Tensor.set_ or "set_data" in name:
        return "sets data"
    if name.startswith(("flat_apply", "invoke_leaf_function")):
        return "nonstrict"
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return "torch" if str(target).startswith(("aten.", "prims.", "profiler.")) else "opaque"
    if module.startswith("torch._dynamo"):
        return "numpy" if type(target).__name__.startswith("numpy_") or name.startswith("numpy_") else "opaque"
    return "torch" if module.partition(".")[0] in ("torch", "_operator", "math", "builtins") else "opaque"


@contextmanager
def quiet() -> Iterator[None]:
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = disabled


def load_inductor() -> None:
    """Import Inductor with a persistent cache, and meanwhile run its slow probe of the CPU's ISA on a thread."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # On import, torch sets this variable to its default, a temporary folder. So treat that value as unset.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        # Inductor's keys leave out the instruction set, but its code is tiled for one vector width.
        capability = torch.backends.cpu.get_cpu_capability().lower()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(platformdirs.user_cache_path("treadle") / "inductor" / capability)
    from torch._inductor import codecache, cpu_vec_isa  # noqa: F401  # Imported here so that the thread imports nothing.

    with ThreadPoolExecutor(1, "treadle-probe") as thread:
        thread.submit(cpu_vec_isa.pick_vec_isa)  # Any error is raised again when Inductor needs the answer.
        from torch._inductor import compile_fx  # noqa: F401


def standalone_compile(
    module: fx.GraphModule, examples: list[Any], config: dict[str, Any], *, symbolic: bool = False
) -> Callable[..., Any]:
    from torch._guards import TracingContext, tracing
    from torch._inductor import standalone_compile

    options = {"config_patches": config}
    if not symbolic:
        return standalone_compile(module, examples, dynamic_shapes="from_example_inputs", options=options)
    with tracing(TracingContext(examples[0].fake_mode)):
        return standalone_compile(module, examples, dynamic_shapes="from_tracing_context", options=options)


def is_extern_kernel(node: fx.Node) -> bool:
    """Return whether Inductor runs this node as a library call, whose output strides may not be those it assumed."""
    from torch._inductor.decomposition import decompositions
    from torch._inductor.lowering import fallbacks, lowerings

    if not isinstance(target := node.target, torch._ops.OpOverload):
        return False
    generated = target not in fallbacks and (target in lowerings or target in decompositions)
    return not generated or target.namespace not in ("aten", "prims") or "convolution" in target.name()


def grad_and_autocast_switches() -> tuple[Callable[[bool], None], Callable[[], bool]]:
    """Return a setter of grad mode that is much faster than `torch.no_grad`, and a test for autocast on any device."""
    return torch._C._set_grad_enabled, torch._C._is_any_autocast_enabled


@contextmanager
def recording_inductor_calls() -> Iterator[list[tuple[Any, list[Tensor], list[Tensor]]]]:
    """Collect (generated function, inputs, outputs) for each call of Inductor's code in the block, if torch allows."""
    calls: list[tuple[Any, list[Tensor], list[Tensor]]] = []
    graph_class: Any = getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)
    if graph_class is None:
        yield calls
        return
    call = graph_class.__call__

    def recording(graph: Any, inputs: Sequence[Tensor]) -> Any:
        given = list(inputs)  # Copied, because the call empties the list.
        outputs = call(graph, inputs)
        calls.append((getattr(graph, "current_callable", None), given, list(outputs)))
        return outputs

    with patch.object(graph_class, "__call__", recording):
        yield calls


@contextmanager
def stopping_compile_workers() -> Iterator[None]:
    """After the block, end the threads and processes that Inductor keeps. It starts new ones when it needs them."""
    before = set(threading.enumerate())
    try:
        yield
    except BaseException:
        if utils := sys.modules.get("torch._inductor.utils"):
            utils.clear_caches()  # The caches hold futures that are about to be cancelled.
        raise
    finally:
        if inductor := sys.modules.get("torch._inductor.async_compile"):  # Not imported here, as that takes seconds.
            inductor.shutdown_compile_workers()
            if (pool := inductor.AsyncCompile.pool).cache_info().currsize:
                pool().shutdown(cancel_futures=True)
                pool.cache_clear()
        started: set[Any] = set(threading.enumerate()) - before
        for thread in started:
            if thread.name == "tqdm_monitor":  # Even Inductor's hidden progress bars start this thread.
                thread.exit()
