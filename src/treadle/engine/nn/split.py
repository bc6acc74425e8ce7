"""Splits a torch module into pipeline stages at named submodules. Its own `forward` runs, with hooks as marks."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from treadle.engine.core import Frame, MarkedStages, Stage
from treadle.errors import InputError, did_you_mean

log = logging.getLogger("treadle")


class SplitModule(MarkedStages):
    """A stage starts at the first call of its split, or of a module inside it, since a container is not called."""

    def __init__(self, model: nn.Module, splits: Sequence[str], run_whole: Stage) -> None:
        self.model, self.splits, self._run_whole = model, splits, run_whole
        modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if path}
        places = Counter(modules.values())
        self._starts = []
        for name in splits:
            if name not in modules:
                raise InputError(f"splits names {name!r}, which is not a submodule{did_you_mean(name, modules)}")
            # Leave out a member that is also registered elsewhere, such as an activation that all blocks share.
            inside = Counter(module for _, module in modules[name].named_modules(remove_duplicate=False))
            own = [module for module in inside if places[module] == inside[module] * places[modules[name]]]
            self._starts.append(own)
        self._order_checked = False

    def __call__(self, inputs: Any, frame: Frame) -> Any:
        if self._order_checked or not frame.training:
            return self._run_whole(inputs, frame)
        called: dict[int, None] = {}

        def note(stage: int, _: Any) -> None:
            if stage not in called and (latest := max(called, default=0)) > stage:
                first, second = self.splits[stage - 1], self.splits[latest - 1]
                raise InputError(f"splits must be in the order that they run, but {second!r} is not after {first!r}")
            called[stage] = None

        with self._hooks(note):
            output = self._run_whole(inputs, frame)
        self._order_checked = True
        if missed := [name for stage, name in enumerate(self.splits, 1) if stage not in called]:
            log.warning("splits names %r, which the model did not call, so no stage started there", missed[0])
        return output

    @contextmanager
    def marking(self, on_start: Callable[[int, Any], None]) -> Iterator[None]:
        current = 0

        def start(stage: int, arguments: Any) -> None:
            nonlocal current
            if stage > current:
                current = stage
                on_start(stage, arguments)

        with self._hooks(start):
            yield

    @contextmanager
    def _hooks(self, on_call: Callable[[int, Any], None]) -> Iterator[None]:
        def hook(stage: int, module: nn.Module, args: Any, kwargs: Any) -> None:
            on_call(stage, (args, kwargs))

        with ExitStack() as stack:
            # Each hook is prepended, so go backwards, for a module that starts several stages.
            for stage, modules in reversed(list(enumerate(self._starts, 1))):
                for module in modules:
                    # A ScriptModule hides this method, but does run the hooks.
                    register = partial(nn.Module.register_forward_pre_hook, module, prepend=True, with_kwargs=True)
                    stack.enter_context(register(partial(hook, stage)))
            yield
