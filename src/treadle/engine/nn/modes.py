"""Switches modules between training and evaluation mode, and back, through their own `train` methods."""

from collections.abc import Iterator, Sequence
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
        # Parents come first, since `train` recurses. An override may do more than set the flag, as LoRA layers do.
        for module, flag in flags:
            if module.training != flag:
                module.train(flag)
                module.training = flag
