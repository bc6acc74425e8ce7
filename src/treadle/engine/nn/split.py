"""Splits a torch module into pipeline stages, at the names of submodules.

Only the modules that contain a split are traced, with torch.fx. All others are leaves, and may run any code.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from treadle.engine.compile import guards
from treadle.engine.core import Frame, Guarded, pytree, stage_starts, tensors_in
from treadle.engine.nn.fx_tracer import AssumptionFailed, Modes, Tracer
from treadle.errors import InputError, did_you_mean


class StageValues(NamedTuple):
    split_graph: "_SplitGraph"
    values: dict[str, Any]
    """Every value that a later stage reads, by fx node name. The next stage empties this dict, to free memory."""


class SplitModule:
    """Runs a module one stage at a time. `call(model, inputs)` runs the whole model."""

    def __init__(self, model: nn.Module, splits: Sequence[str], call: Callable[[nn.Module, Any], Any]) -> None:
        modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if path}
        for name in splits:
            if name not in modules:
                raise InputError(f"splits names {name!r}, which is not a submodule{did_you_mean(name, modules)}")
        # These containers are never called, so a split at one starts at whichever of its members runs first.
        containers = (nn.ModuleList, nn.ModuleDict)
        self.traced = {"": model} | {
            path: module
            for path, module in modules.items()
            if any(name.startswith(f"{path}.") for name in splits) or isinstance(module, containers)
        }
        self._starts = {name: set(modules[name].modules()) for name in splits}
        self._call = call
        self._graphs: dict[bool, tuple[object, _SplitGraph]] = {}

    def begin(self, inputs: Any, frame: Frame) -> StageValues:
        """Trace the model if necessary, and return its inputs as the first stage's `StageValues`."""
        values = {f"input_{index}": tensor for index, tensor in enumerate(tensors_in(inputs))}
        return StageValues(self._trace(inputs, frame), values)

    def run(self, stage: int, inputs: StageValues) -> Any:
        try:
            return inputs.split_graph.run(stage, inputs.values)
        except AssumptionFailed as error:
            raise self._cannot_split("", error) from error

    def _trace(self, inputs: Any, frame: Frame) -> "_SplitGraph":
        """Return the split graph. A trace bakes in Python values and hooks, so it is redone when one changes."""
        guarded = [Guarded(path, module) for path, module in self.traced.items()]
        modes = Modes.now(frame.rng.key.device.type)
        leaves, structure = pytree.tree_flatten(inputs)
        plain = [Tensor if isinstance(x, Tensor) else x for x in leaves]
        code = [guards.code_of(module) for module in self.traced.values()]
        signature = structure, plain, modes, guards.snapshot(guarded), code
        if self._graphs.get(frame.training, [None])[0] != signature:
            root = _Root(self.traced[""], self._call, plain, structure)
            tracer = Tracer(root, {module: path for path, module in self.traced.items()}, root.tensors, modes.device)
            rng_count = frame.rng.count
            try:
                with guards.forbid_mutation(guarded):
                    graph = tracer.run()
                if frame.rng.count != rng_count:
                    raise RuntimeError("it draws random numbers of a fixed shape")
            except Exception as error:
                raise self._cannot_split(tracer.current_module, error) from error
            self._graphs[frame.training] = signature, _SplitGraph(root, graph, self._stages(root, graph), modes)
        return self._graphs[frame.training][1]

    def _cannot_split(self, path: str, error: Exception) -> InputError:
        """Return the error for a failed trace of submodule `path`. That may be library code, so advise a new split."""
        holder = f"the {type(self.traced[path]).__name__}" if path else "a module"
        advice = f"split before or after {path}, not inside it" if path else "move that code into a submodule"
        return InputError(
            f"the model cannot be split at {', '.join(self._starts)}: "
            f"{holder} that holds a split cannot be traced by torch.fx ({error}); {advice}"
        )

    def _stages(self, root: nn.Module, graph: fx.Graph) -> list[list[fx.Node]]:
        nodes = [node for node in graph.nodes if node.op != "placeholder"]
        called = [root.get_submodule(node.target) if node.op == "call_module" else None for node in nodes]
        first_call = {}
        for name, members in self._starts.items():
            start = next((index for index, module in enumerate(called) if module in members), None)
            if start is None:
                raise InputError(f"splits names {name!r}, which the model never calls")
            first_call[name] = start
        starts = stage_starts(list(first_call), first_call, "a submodule")
        return [nodes[start:end] for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True)]


class _Root(nn.Module):
    """Wraps the model for tracing, so that fx sets its constants on this wrapper and not on the user's model."""

    def __init__(self, model: nn.Module, call: Callable[..., Any], plain: list[Any], structure: Any) -> None:
        super().__init__()
        self.model = model
        self.tensors = plain.count(Tensor)

        def run(tensors: Any) -> Any:
            return call(model, structure.unflatten(next(tensors) if leaf is Tensor else leaf for leaf in plain))

        self.run = run

    def forward(self, *tensors: Any) -> Any:
        return self.run(iter(tensors))


@dataclass(frozen=True)
class _SplitGraph:
    root: nn.Module
    graph: fx.Graph
    stages: list[list[fx.Node]]
    modes: Modes
    """The grad and autocast modes outside the model's `forward`."""

    def run(self, stage: int, values: dict[str, Any]) -> Any:
        interpreter = fx.Interpreter(self.root, graph=self.graph)
        interpreter.env = {node: values.pop(node.name) for node in self.graph.nodes if node.name in values}
        for node in self.stages[stage]:
            with nullcontext() if node.meta["modes"] == self.modes else node.meta["modes"].applied():
                interpreter.env[node] = interpreter.run_node(node)
            if node.op == "output":
                return interpreter.env[node]
            for finished in interpreter.user_to_last_uses.get(node, ()):
                del interpreter.env[finished]
        return StageValues(self, {node.name: value for node, value in interpreter.env.items() if node.users})
