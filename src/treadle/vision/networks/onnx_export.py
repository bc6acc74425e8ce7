"""Turns torch code into an ONNX graph, with PyTorch's exporter."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from treadle.errors import UnsupportedError
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import noise_images
from treadle.vision.scoring.task import TASKS

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18


class _Probabilities(nn.Module):
    def __init__(self, logits: Callable[[Tensor], Tensor], card: ModelCard) -> None:
        super().__init__()
        self.logits = logits
        self.activation = TASKS[card.task](card.class_names).activation

    def forward(self, images: Tensor) -> Tensor:
        return self.activation(self.logits(images))


@contextmanager
def _symbolic_len(model: object) -> Iterator[None]:
    """Shadow `len` in the user's Python modules. Otherwise `x.view(len(x), -1)` exports a fixed batch size."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    scopes = (getattr(type(layer).forward, "__globals__", {"len": len}) for layer in layers)
    with ExitStack() as stack:
        for scope in scopes:
            if "len" not in scope and not scope["__name__"].startswith(("torch.", "transformers.")):
                scope["len"] = lambda sized: sized.shape[0] if isinstance(sized, Tensor) else len(sized)
                stack.callback(scope.pop, "len")
        yield


def to_onnx(logits: Callable[[Tensor], Tensor], card: ModelCard) -> "ModelProto":
    logging.disable(logging.WARNING)  # The exporter warns about the operators of every library that is not installed.
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), _symbolic_len(logits):
            program = torch.onnx.export(
                _Probabilities(logits, card).eval(),
                (noise_images(card.shape),),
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
        del node.metadata_props[:]  # These hold stack traces, which would leak this installation's paths.
    return model
