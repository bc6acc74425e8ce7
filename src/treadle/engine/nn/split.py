"""Cuts a torch module into pipeline stages, at the names of submodules.

Only the modules that hold a split are traced, with torch.fx. All others stay whole, and may do as they like.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from treadle.engine.compile import guards
from treadle.engine.core import Frame, Guarded, pytree, stage_starts
from treadle.engine.nn.fx_tracer import Modes, Tracer, WrongGuess
from treadle.errors import InputError, nearest


class Carried(NamedTuple):
    """What one stage hands to the next."""

    cut: "_Cut"
    values: dict[str, Any]
    """All that a later stage reads, by the name of its node. The next stage empties it."""


class SplitModule:
    """Runs the stages. `call` takes (model, inputs), and calls the one on the other."""

    def __init__(self, model: nn.Module, splits: Sequence[str], call: Callable[[nn.Module, Any], Any]) -> None:
        modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if path}
        for name in splits:
            if name not in modules:
                raise InputError(f"splits names {name!r}, which is not a submodule{nearest(name, modules)}")
        # A container has no call of its own, so its stage starts at whichever of its members runs first.
        containers = (nn.ModuleList, nn.ModuleDict)
        self.opened = {"": model} | {
            path: module
            for path, module in modules.items()
            if any(name.startswith(f"{path}.") for name in splits) or isinstance(module, containers)
        }
        self._starts = {name: set(modules[name].modules()) for name in splits}
        self._call = call
        self._cuts: dict[bool, tuple[object, _Cut]] = {}

    def begin(self, inputs: Any, frame: Frame) -> Carried:
        """Return the model's inputs as the first stage takes them."""
        leaves, structure = pytree.tree_flatten(inputs)
        tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
        return Carried(self._cut(leaves, structure, frame), {f"input_{index}": x for index, x in enumerate(tensors)})

    def run(self, stage: int, carried: Carried) -> Any:
        try:
            return carried.cut.run(stage, carried.values)
        except WrongGuess as error:
            raise self._refusal("", error) from error

    def _cut(self, leaves: list[Any], structure: Any, frame: Frame) -> "_Cut":
        """A trace freezes Python values and hooks, so it is made again when one has changed."""
        guarded = [Guarded(path, module) for path, module in self.opened.items()]
        modes = Modes.now(frame.rng.key.device.type)
        plain = [Tensor if isinstance(x, Tensor) else x for x in leaves]
        signature = (
            structure,
            plain,
            modes,
            guards.snapshot(guarded),
            [guards.code_of(module.holder) for module in guarded],
        )
        if self._cuts.get(frame.training, [None])[0] != signature:
            root = _Root(self.opened[""], self._call, plain, structure)
            tracer = Tracer(root, {module: path for path, module in self.opened.items()}, root.tensors, modes.device)
            rng = frame.rng.count
            try:
                with guards.forbid_mutation(guarded):
                    graph = tracer.run()
                if frame.rng.count != rng:
                    raise RuntimeError("it draws random numbers of a fixed shape")
            except Exception as error:
                raise self._refusal(tracer.inside, error) from error
            self._cuts[frame.training] = signature, _Cut(root, graph, self._stages(root, graph), modes)
        return self._cuts[frame.training][1]

    def _refusal(self, path: str, error: Exception) -> InputError:
        """`path` names the submodule at fault, if that is known. Its code may not be the user's to change."""
        holder = f"the {type(self.opened[path]).__name__}" if path else "a module"
        advice = f"split before or after {path}, not inside it" if path else "move that code into a submodule"
        return InputError(
            f"the model cannot be split at {', '.join(self._starts)}: "
            f"{holder} that holds a split cannot be traced by torch.fx ({error}); {advice}"
        )

    def _stages(self, root: nn.Module, graph: fx.Graph) -> list[list[fx.Node]]:
        nodes = [node for node in graph.nodes if node.op != "placeholder"]
        called = [root.get_submodule(node.target) if node.op == "call_module" else None for node in nodes]
        places = {}
        for name, members in self._starts.items():
            start = next((index for index, module in enumerate(called) if module in members), None)
            if start is None:
                raise InputError(f"splits names {name!r}, which the model never calls")
            places[name] = start
        starts = stage_starts(list(places), places, "a submodule")
        return [nodes[start:end] for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True)]


class _Root(nn.Module):
    """Holds the model, and the constants that a trace finds, so that those are not set on the model."""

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
class _Cut:
    root: nn.Module
    graph: fx.Graph
    stages: list[list[fx.Node]]
    modes: Modes
    """Those in force around the model."""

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
        return Carried(self, {node.name: value for node, value in interpreter.env.items() if node.users})
