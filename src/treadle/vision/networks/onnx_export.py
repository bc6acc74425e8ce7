"""Turns torch code into an ONNX graph, with PyTorch's exporter."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from treadle.errors import UnsupportedError
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import noise_images
from treadle.vision.scoring.regression import Regression

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

OPSET = 18
LOGITS = "logits"
"""The name of the head's output in every graph that treadle writes."""


class _Wrapper(nn.Module):
    def __init__(self, logits: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.logits = logits

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images)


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
                _Wrapper(logits).eval(),
                (noise_images(card.shape),),
                input_names=["images"],
                output_names=[LOGITS],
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
    append_activation(model.graph, card, model.graph.output[0].type.tensor_type.shape.dim[0].dim_value or "batch")
    return model


def append_activation(graph: "GraphProto", card: ModelCard, batch: int | str) -> None:
    """Make the task's activation of `LOGITS` the graph's only output."""
    from onnx import TensorProto, helper

    task, count = card.make_task(), len(card.class_names)

    def apply(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"treadle.activation.{len(graph.node)}"
        while any(tensor.name == name for tensor in graph.initializer):  # An earlier export's folded constant.
            name += "_"
        graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return graph.node[-1].output[0]

    def constant(values: Sequence[float]) -> str:
        return apply("Constant", value=helper.make_tensor("", TensorProto.FLOAT, [len(values)], values))

    logits = LOGITS if card.temperature == 1 else apply("Div", LOGITS, constant([card.temperature]))
    if isinstance(task, Regression):
        values = apply("Add", apply("Mul", LOGITS, constant(task.std)), constant(task.mean))
        if any(task.graded):
            sine = apply("Sin", apply("Mul", values, constant([math.tau])))
            apply("Sub", values, apply("Mul", sine, constant(task.pull)))
    elif card.task == "multi-label":
        apply("Sigmoid", logits)
    else:
        apply("Softmax", logits, axis=1)
    graph.node[-1].output[0] = output = task.output_name
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, [batch, count]))
