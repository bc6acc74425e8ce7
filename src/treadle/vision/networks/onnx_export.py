"""Turns torch code into an ONNX graph, with PyTorch's exporter."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from treadle.errors import UnsupportedError
from treadle.vision.networks.card import Card
from treadle.vision.networks.network import probe
from treadle.vision.scoring.task import TASKS

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18


class _Probabilities(nn.Module):
    def __init__(self, logits: Callable[[Tensor], Tensor], card: Card) -> None:
        super().__init__()
        self.logits = logits
        self.activation = TASKS[card.task](card.class_names).activation

    def forward(self, images: Tensor) -> Tensor:
        return self.activation(self.logits(images))


@contextmanager
def _symbolic_len(model: object) -> Iterator[None]:
    """Python's `len` gives a plain number, so `x.view(len(x), -1)` in a user's `forward` would fix the batch size."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    names = (getattr(type(layer).forward, "__globals__", {"len": len}) for layer in layers)
    with ExitStack() as stack:
        for scope in names:
            if "len" not in scope and not scope["__name__"].startswith(("torch.", "transformers.")):
                scope["len"] = lambda sized: sized.shape[0] if isinstance(sized, Tensor) else len(sized)
                stack.callback(scope.pop, "len")
        yield


def to_onnx(logits: Callable[[Tensor], Tensor], card: Card) -> "ModelProto":
    logging.disable(logging.WARNING)  # It lists the operators of every library that is not installed.
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), _symbolic_len(logits):
            program = torch.onnx.export(
                _Probabilities(logits, card).eval(),
                (probe(card.shape),),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UnsupportedError(f"PyTorch cannot export {card.model_name}: {cause}") from error
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this installation.
    return model
