"""Turns torch code into an ONNX graph, with PyTorch's exporter."""

import logging
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from treadle.errors import UnsupportedError
from treadle.vision.networks.card import Card
from treadle.vision.networks.network import probe
from treadle.vision.task import TASKS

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


def to_onnx(logits: Callable[[Tensor], Tensor], card: Card) -> "ModelProto":
    logging.disable(logging.WARNING)  # It lists the operators of every library that is not installed.
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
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
