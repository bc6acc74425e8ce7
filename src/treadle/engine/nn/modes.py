"""Switches modules between training and evaluation mode, and back, through their own `train` methods."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import nn


@contextmanager
def in_mode(roots: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """Call `train(training)` on each root that is not in that mode, and restore every submodule's mode afterwards.

    A root in training mode is left alone for training, so that a batch norm that the user has frozen stays frozen.
    """
    if training:
        switched = [root for root in roots if not root.training]
    else:
        switched = [root for root in roots if any(module.training for module in root.modules())]
    flags = [(module, module.training) for root in switched for module in root.modules()]
    try:
        for root in switched:
            root.train(training)
        yield
    finally:
        _restore(flags)


@contextmanager
def with_train_overrides(model: nn.Module) -> Iterator[None]:
    """Run each overridden `train()`, as a plain loop's `model.train()` does, even if its module is in training mode.

    An override often freezes batch norms. Submodules that the user has put in eval mode stay so.
    """
    overriding = [each for each in model.modules() if each.training and type(each).train is not nn.Module.train]
    flags = [(module, module.training) for module in model.modules()] if overriding else []
    try:
        for module in overriding:
            if module.training:
                module.train(True)
        _restore(flag for flag in flags if not flag[1])
        yield
    finally:
        _restore(flags)


def _restore(flags: Iterable[tuple[nn.Module, bool]]) -> None:
    # Parents come first, since `train` recurses. An override may do more than set the flag, as LoRA layers do.
    for module, flag in flags:
        if module.training != flag:
            module.train(flag)
            module.training = flag
