"""ONNX classifiers. The graph is edited to take pixels and give probabilities, and trains up to its logits."""

import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

import treadle.onnx
from treadle.engine.nn import program_for
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.onnx import files
from treadle.vision.data.splits.lineage import CARD_KEY
from treadle.vision.job import Job
from treadle.vision.networks.card import Card
from treadle.vision.networks.input_format import Habits
from treadle.vision.networks.network import Linear, Network, are_probabilities, frozen_part, head_note, probe

_IMAGES, _LOGITS, _PROBABILITIES = "images", "logits", "probabilities"
_ENDINGS = ("Softmax", "LogSoftmax", "Identity")
_SHAPING = ("Flatten", "Cast", "Squeeze", "Reshape")
_LAYERS = ("Conv", "Gemm", "MatMul", "BatchNormalization")
_Steps = list[tuple[str, list[str], dict[str, Any]]]
"""Operators in a row, each with its other inputs and its attributes."""


class OnnxNetwork(Network):
    suffix = ".onnx"

    def __init__(self, file: files.File, card: Card, notes: Sequence[str] = ()) -> None:
        graph = self._graph = file.model.graph
        logits = _before_ending(graph)
        self._external = file.external
        self.module = treadle.onnx.load(file.model, outputs=logits)
        self.module.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        weights = self.module.weights()
        last = next(node for node in reversed(graph.node) if not weights.keys().isdisjoint(node.input))
        head = [name for node in _head(graph, logits) or [last] for name in node.input if name in weights]
        self._head_names = head
        super().__init__(card, program_for(self.module, None), [weights[n] for n in head], notes, pretrained=True)

    @property
    def has_batch_norm(self) -> bool:
        return bool(self.module.statistics())

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._backbone.to(pixels.device)(pixels.float()).flatten(1)

    @cached_property
    def _backbone(self) -> torch.nn.Module:
        if not (head := _head(self._graph, _before_ending(self._graph, (*_ENDINGS, "Flatten", "Cast")))):
            raise UnsupportedError(f"{self.card.model_name} does not end in a Gemm or MatMul, so it has no features")
        return treadle.onnx.load(self._model(), outputs=head[0].input[0]).eval()

    def freeze(self, depth: float) -> None:
        own = (self.module.weights() | self.module.statistics()).keys() - set(self._head_names)
        layers = [names for node in self._graph.node if (names := own & set(node.input))]
        if depth == 0:
            self.module.freeze().unfreeze(*self._head_names)
        elif frozen := [name for names in frozen_part(layers, depth) for name in names]:
            self.module.freeze(*frozen)

    def save(self, path: Path) -> None:
        files.write(files.File(self._model(), self._external), path)

    def to_onnx(self) -> ModelProto:
        """A fixed batch size also stands in the shapes of Reshape nodes. Export checks the result."""
        model = self._model()
        graph = model.graph
        if fixed := graph.input[0].type.tensor_type.shape.dim[0].dim_value:
            constants = {tensor.name: tensor for tensor in graph.initializer}
            constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
            for node in list(graph.node):
                if node.op_type == "Reshape" and (constant := constants.get(node.input[1])) and constant.dims:
                    shape = numpy_helper.to_array(constant)
                    if shape[0] == fixed:  # 0 copies the input's size.
                        node.input[1] = _constant(graph, f"{node.output[0]}.shape", np.array([0, *shape[1:]]))
                        del node.attribute[:]
            del graph.value_info[:]
            _drop_unused(graph)
        for value in (graph.input[0], graph.output[0]):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        return model

    def _model(self) -> ModelProto:
        file = self.module._content.file_with(self.module.weights() | self.module.statistics(), inference=True)
        return with_card(file.model, self.card)


def with_card(model: ModelProto, card: Card) -> ModelProto:
    own = {CARD_KEY: card.to_json(), "class_names": json.dumps(card.class_names)}
    helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | own)
    return model


def load(path: Path) -> OnnxNetwork:
    file = files.read(path)
    if (card := _card(file.model, path)) is None:
        raise InputError(f"{path} was not written by treadle, so its classes are unknown")
    return OnnxNetwork(file, card)


def from_file(job: Job, path: Path) -> OnnxNetwork:
    if job.recipe.norm_layer or job.recipe.standardise_images:
        raise InputError(f"norm-layer and standardise-images do not apply to an ONNX file such as {path}")
    file = files.read(path)
    graph, earlier = file.model.graph, _card(file.model, path)
    # Old files list their weights among the inputs, and have an IR version that demands it of new ones too.
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    file.model.ir_version = max(file.model.ir_version, 4)
    if len(inputs) != 1 or len(dims := list(inputs[0].type.tensor_type.shape.dim)) != 4:
        raise InputError(f"{path} needs one input, of four axes: a batch of images")
    sizes = [dim.dim_value for dim in dims[1:]]
    channels_first = earlier is None and sizes[2] not in (1, 3)
    height, width, channels = (*sizes[1:], sizes[0]) if channels_first else sizes
    notes: list[str] = []
    if earlier:
        card = earlier.continued(job, path)
    else:
        habits = Habits((height, width) if height and width else None, channels)
        card = Card.for_job(job, str(path), habits)
        if not job.recipe.states_normalisation and inputs[0].type.tensor_type.elem_type == TensorProto.FLOAT:
            flat = torch.ones(dims[0].dim_value or 2, *card.shape)
            flat = flat.permute(0, 3, 1, 2) if channels_first else flat
            habits, notes = habits.with_own_normalisation(lambda value: _first_input(file.model, flat * value))
            card = Card.for_job(job, str(path), habits)
    if height and width and (height, width) != card.shape[:2]:
        raise DimensionError(f"{path} takes images of {height}x{width} only; leave out --image-size")
    batch = dims[0].dim_value or "batch"
    if earlier is None:
        _prepend_normalisation(graph, inputs[0], card, batch, channels_first=channels_first)
    note = _fit_head(file.model, card, batch, earlier.class_names if earlier else None)
    network = OnnxNetwork(file, card, [*notes, note])
    # The constants of a normalisation are not weights to train.
    if notes and (fixed := network.module.weights().keys() & _before_first_layer(graph)):
        network.module.freeze(*fixed)
    return network


def _first_layer(graph: onnx.GraphProto) -> NodeProto | None:
    return next((node for node in graph.node if node.op_type in _LAYERS), None)


def _before_first_layer(graph: onnx.GraphProto) -> set[str]:
    first = _first_layer(graph)
    return {name for node in itertools.takewhile(lambda node: node is not first, graph.node) for name in node.input}


def _first_input(model: ModelProto, images: torch.Tensor) -> torch.Tensor | None:
    if (first := _first_layer(model.graph)) is None or first.input[0] not in _makers(model.graph):
        return None
    with torch.no_grad():
        return treadle.onnx.load(model, outputs=first.input[0]).eval()(images)


def _card(model: ModelProto, path: Path) -> Card | None:
    return next((Card.read(entry.value, path) for entry in model.metadata_props if entry.key == CARD_KEY), None)


def _prepend_normalisation(
    graph: onnx.GraphProto, old: onnx.ValueInfoProto, card: Card, batch: int | str, *, channels_first: bool
) -> None:
    given, kind = _vacate(graph, old.name, "prepared"), old.type.tensor_type.elem_type
    _vacate(graph, _IMAGES, "own_images")
    # A model that takes bytes normalises them itself.
    mean, std = ([0], [1]) if kind == TensorProto.UINT8 else np.multiply([card.pixel_mean, card.pixel_std], 255)
    steps: _Steps = [
        ("Sub", [_constant(graph, "pixel_mean", np.array(mean, np.float32))], {}),
        ("Div", [_constant(graph, "pixel_std", np.array(std, np.float32))], {}),
        ("Transpose", [], {"perm": [0, 3, 1, 2] if channels_first else [0, 1, 2, 3]}),
        ("Cast", [], {"to": kind}),
    ]
    for place, node in enumerate(_chain(graph, _IMAGES, steps, given)):
        graph.node.insert(place, node)
    del graph.input[:]
    graph.input.append(helper.make_tensor_value_info(_IMAGES, TensorProto.FLOAT, [batch, *card.shape]))


def _fit_head(model: ModelProto, card: Card, batch: int | str, earlier: tuple[str, ...] | None) -> str:
    """`earlier` are the classes of the head. If they are unknown, a head of the right size stays."""
    graph, classes = model.graph, len(card.class_names)
    _vacate(graph, _PROBABILITIES, "own_probabilities")
    _vacate(graph, _LOGITS, "own_logits")
    logits = _before_ending(graph, (*_ENDINGS, "Sigmoid"))
    if not (head := _head(graph, logits)) and (inner := _before_ending(graph, (*_ENDINGS, "Sigmoid", *_SHAPING))):
        head = _head(graph, inner)
        logits = inner if head else logits
    features = head[0].input[0] if head else logits
    with torch.no_grad():
        found = treadle.onnx.load(model, outputs=[logits, features]).eval()(probe(card.shape))
    width = found[0].shape[1:].numel()
    known: tuple[str, ...] = ()
    kept = earlier in (None, card.class_names) and width == classes and not are_probabilities(found[0])
    nodes: _Steps = [("Cast", [], {"to": TensorProto.FLOAT}), ("Flatten", [], {})]
    if not kept:
        if are_probabilities(found[1]):
            raise DimensionError(
                f"{card.model_name} has no last Gemm or MatMul to replace by one for {classes} classes"
            )
        if found[1].ndim == 4:
            nodes.insert(1, ("GlobalAveragePool", [], {}))
        inputs = found[1].shape[1] if found[1].ndim == 4 else found[1].shape[1:].numel()
        rows = Linear((torch.randn(inputs, classes) * 0.01).T, torch.zeros(classes))
        if found[1].ndim == 2 and (old := _linear(graph, head)):
            known = card.class_names if (width, classes) == (1, 2) else earlier or ()
            rows = (old.for_two_classes() if width == 1 else old).carried_over(known, card.class_names) or rows
        kernel = _constant(graph, "head.weight", rows.weight.T.numpy())
        nodes.append(("Gemm", [kernel, _constant(graph, "head.bias", rows.bias.numpy())], {}))
    elif found[0].ndim == 2:
        nodes = nodes[:1] if _is_narrow(graph) else [("Identity", [], {})]
    graph.node.extend(_chain(graph, logits if kept else features, nodes, _LOGITS))
    graph.node.append(helper.make_node("Softmax", [_LOGITS], [_PROBABILITIES], axis=1))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(_PROBABILITIES, TensorProto.FLOAT, [batch, classes]))
    _drop_unused(graph)
    return head_note(card.class_names if kept else known, card.class_names)


def _linear(graph: onnx.GraphProto, head: Sequence[NodeProto]) -> Linear | None:
    stored = {tensor.name: tensor for tensor in graph.initializer}
    if not head or head[0].input[1] not in stored:
        return None
    kernel, *bias = (
        torch.tensor(numpy_helper.to_array(stored[name]), dtype=torch.float32)
        for node in head
        for name in node.input
        if name in stored
    )
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in head[0].attribute}
    weight = (kernel if options.get("transB") else kernel.T) * options.get("alpha", 1)
    return Linear.of(weight, bias[0].flatten().expand(len(weight)) * options.get("beta", 1) if bias else None)


def _chain(graph: onnx.GraphProto, source: str, steps: _Steps, result: str) -> list[NodeProto]:
    tensors = [source, *(_unused(graph, f"{result}.{operator.lower()}") for operator, _, _ in steps[:-1]), result]
    return [
        helper.make_node(operator, [tensors[place], *operands], [tensors[place + 1]], **attributes)
        for place, (operator, operands, attributes) in enumerate(steps)
    ]


def _is_narrow(graph: onnx.GraphProto) -> bool:
    return graph.output[0].type.tensor_type.elem_type != TensorProto.FLOAT


def _before_ending(graph: onnx.GraphProto, endings: Sequence[str] = _ENDINGS) -> str:
    makers, name = _makers(graph), graph.output[0].name
    while name in makers and makers[name].op_type in endings:
        name = makers[name].input[0]
    return name


def _head(graph: onnx.GraphProto, logits: str) -> list[NodeProto]:
    """Return the nodes of the dense layer that makes the logits, if one does."""
    makers = _makers(graph)
    if (last := makers.get(logits)) is None:
        return []
    if last.op_type == "Add":
        return next(([makers[x], last] for x in last.input if x in makers and makers[x].op_type == "MatMul"), [])
    return [last] if last.op_type in ("Gemm", "MatMul") else []


def _makers(graph: onnx.GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _unused(graph: onnx.GraphProto, name: str) -> str:
    taken, name = {*_makers(graph), *(tensor.name for tensor in graph.initializer)}, f"treadle.{name}"
    while name in taken:
        name += "_"
    return name


def _constant(graph: onnx.GraphProto, name: str, value: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), _unused(graph, name)))
    return graph.initializer[-1].name


def _vacate(graph: onnx.GraphProto, name: str, instead: str) -> str:
    """If a tensor has a name that the edited graph needs, give it another. Return the name that it then has."""
    if name not in (_IMAGES, _LOGITS, _PROBABILITIES):
        return name
    instead = _unused(graph, instead)
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [instead if other == name else other for other in names]
    for value in (*graph.output, *graph.value_info):
        value.name = instead if value.name == name else value.name
    return instead


def _drop_unused(graph: onnx.GraphProto) -> None:
    # A subgraph may read any tensor, without naming it among its node's inputs.
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return
    needed = {value.name for value in graph.output}
    for place in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[place].output):
            del graph.node[place]
        else:
            needed.update(graph.node[place].input)
    for table in (graph.initializer, graph.value_info):
        for place in reversed(range(len(table))):
            if table[place].name not in needed:
                del table[place]
