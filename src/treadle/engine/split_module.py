"""Cuts a torch module into pipeline stages, at the names of submodules.

Only the modules that hold a split are traced, with torch.fx. All others stay whole, and may do as they like.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from treadle.engine import watch
from treadle.engine.frame import Frame
from treadle.engine.watch import Watched
from treadle.errors import InputError, nearest


class Carried(NamedTuple):
    """What one stage hands to the next."""

    cut: "_Cut"
    values: dict[str, Any]
    """All that a later stage reads, by the name of its node."""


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

    def run(self, stage: int, values: Any, frame: Frame) -> Any:
        if stage == 0:
            leaves, structure = pytree.tree_flatten(values)
            tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
            values = Carried(
                self._cut(leaves, structure, frame), {f"input_{index}": x for index, x in enumerate(tensors)}
            )
        return values.cut.run(stage, values.values)

    def _cut(self, leaves: list[Any], structure: Any, frame: Frame) -> "_Cut":
        """A trace freezes Python values, so it is made again when one has changed."""
        watched = [Watched(path, module) for path, module in self.opened.items()]
        signature = structure, [Tensor if isinstance(x, Tensor) else x for x in leaves], watch.settings(watched)
        if self._cuts.get(frame.training, [None])[0] != signature:
            root = _Root(self.opened[""], self._call, leaves, structure)
            draws = frame.draws.count
            try:
                with watch.unchanged(watched):
                    graph = _Tracer(set(root.modules()), {root, *self.opened.values()}).trace(root)
                if frame.draws.count != draws:
                    raise RuntimeError("it draws random numbers of a fixed shape")
            except Exception as error:
                raise InputError(
                    f"the model cannot be split at {', '.join(self._starts)}: the `forward` of each module that holds "
                    f"a split must be one that torch.fx can trace ({error}); move that code into a submodule"
                ) from error
            self._cuts[frame.training] = signature, _Cut(root, graph, self._stages(root, graph))
        return self._cuts[frame.training][1]

    def _stages(self, root: nn.Module, graph: fx.Graph) -> list[list[fx.Node]]:
        nodes = [node for node in graph.nodes if node.op != "placeholder"]
        called = [root.get_submodule(node.target) if node.op == "call_module" else None for node in nodes]
        starts, previous = [0], "the start of the model"
        for name, members in self._starts.items():
            start = next((index for index, module in enumerate(called) if module in members), None)
            if start is None:
                raise InputError(f"splits names {name!r}, which the model never calls")
            if start <= starts[-1]:
                raise InputError(f"splits must be in the order that they run, but {name!r} is not after {previous}")
            starts.append(start)
            previous = repr(name)
        return [nodes[start:end] for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True)]


class _Root(nn.Module):
    """Holds the model, and the constants that a trace finds, so that those are not set on the model."""

    def __init__(self, model: nn.Module, call: Callable[..., Any], leaves: list[Any], structure: Any) -> None:
        super().__init__()
        self.model = model
        plain = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.tensors = plain.count(Tensor)

        def run(tensors: Any) -> Any:
            return call(model, structure.unflatten(next(tensors) if leaf is Tensor else leaf for leaf in plain))

        self.run = run

    def forward(self, *tensors: Any) -> Any:
        return self.run(iter(tensors))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, known: Collection[nn.Module], opened: Collection[nn.Module]) -> None:
        super().__init__()
        self._known = known
        self._opened = opened

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        count: Any = self.root.tensors
        return root_fn, [self.root, *(self.create_proxy("placeholder", f"input_{i}", (), {}) for i in range(count))]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m not in self._opened

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # While it traces, fx takes over every module call in the process, those of the infeed's thread too.
        return super().call_module(m, forward, args, kwargs) if m in self._known else forward(*args, **kwargs)


@dataclass(frozen=True)
class _Cut:
    root: nn.Module
    graph: fx.Graph
    stages: list[list[fx.Node]]

    def run(self, stage: int, values: dict[str, Any]) -> Any:
        interpreter = fx.Interpreter(self.root, graph=self.graph)
        # Copies, because a layer may work in place on what recomputation needs again.
        values = pytree.tree_map_only(Tensor, Tensor.clone, values)
        interpreter.env = {node: values.pop(node.name) for node in self.graph.nodes if node.name in values}
        for node in self.stages[stage]:
            interpreter.env[node] = interpreter.run_node(node)
            if node.op == "output":
                return interpreter.env[node]
            for finished in interpreter.user_to_last_uses.get(node, ()):
                del interpreter.env[finished]
        return Carried(self, {node.name: value for node, value in interpreter.env.items() if node.users})
