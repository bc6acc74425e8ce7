"""Adapts ONNX classifiers. The graph is edited to map pixels to the task's activation, and is trained on its logits."""

import itertools
import json
import re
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
from treadle.vision.networks.input_format import InputFormat
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import LinearHead, Network, describe_head, frozen_layers, is_softmax, noise_images
from treadle.vision.networks.normalisation import detect_normalisation
from treadle.vision.networks.onnx_export import LOGITS, append_activation

_IMAGES, _OUTPUTS = "images", ("probabilities", "values")
_ENDINGS = ("Softmax", "LogSoftmax", "Identity")
_BOUNDED_ENDINGS = ("Relu", "Softplus", "Tanh", "Exp")
"""Regression models may end in these. They are removed, since standardised targets are unbounded."""
_RESHAPES = ("Flatten", "Cast", "Squeeze", "Reshape")
_LAYER_OPS = ("Conv", "Gemm", "MatMul", "BatchNormalization")
_QUANTISED = re.compile(r"[qQ]uantize|QLinear|QGemm|Integer|NBits")
"""Matches the operators that ONNX Runtime's quantisers write."""
_Steps = list[tuple[str, list[str], dict[str, Any]]]
"""A chain of operators, each as (op_type, its inputs after the first, attributes)."""


class OnnxNetwork(Network):
    suffix = ".onnx"

    def __init__(self, file: files.File, card: ModelCard, notes: Sequence[str] = ()) -> None:
        graph = self._graph = file.model.graph
        logits = self._logits = _strip_endings(graph, LOGITS if LOGITS in _producers(graph) else graph.output[0].name)
        self._external = file.external
        self.module = treadle.onnx.load(file.model, outputs=logits)
        self.module.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        if fixed := self.module.fixed_statistics:
            self.module.freeze(*fixed)
            notes = [*notes, f"freezing batch norm statistics that the file computes or shares, such as {fixed[0]}"]
        weights = self.module.weights()
        last = next(node for node in reversed(graph.node) if not weights.keys().isdisjoint(node.input))
        head = [name for node in _head_nodes(graph, logits) or [last] for name in node.input if name in weights]
        self._head_names = head
        super().__init__(card, program_for(self.module, None), [weights[n] for n in head], notes, pretrained=True)

    @property
    def has_batch_norm(self) -> bool:
        return bool(self.module.statistics())

    @property
    def has_features(self) -> bool:
        return bool(self._head_nodes)

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.logits_and_features(pixels)[:, len(self.card.class_names) :]

    def logits_and_features(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.cat([x.flatten(1) for x in self._with_features.to(pixels.device)(pixels.float())], 1)

    @cached_property
    def _head_nodes(self) -> list[NodeProto]:
        return _head_nodes(self._graph, _strip_endings(self._graph, self._logits, (*_ENDINGS, "Flatten", "Cast")))

    @cached_property
    def _with_features(self) -> torch.nn.Module:
        """A copy of the model, so use it only once training has ended."""
        if not self._head_nodes:
            raise UnsupportedError(f"{self.card.model_name} does not end in a Gemm or MatMul, so it has no features")
        return treadle.onnx.load(self._current_model(), outputs=[self._logits, self._head_nodes[0].input[0]]).eval()

    def freeze(self, depth: float) -> None:
        backbone = (self.module.weights() | self.module.statistics()).keys() - set(self._head_names)
        layers = [names for node in self._graph.node if (names := backbone & set(node.input))]
        if depth == 0:
            self.module.freeze().unfreeze(*self._head_names)
        elif frozen := [name for names in frozen_layers(layers, depth) for name in names]:
            self.module.freeze(*frozen)

    def save(self, path: Path) -> None:
        files.write(files.File(self._current_model(), self._external), path)

    def to_onnx(self) -> ModelProto:
        """Return the model with a dynamic batch axis, even in Reshape constants. The caller checks that it works."""
        model = self._current_model()
        graph = model.graph
        if fixed := graph.input[0].type.tensor_type.shape.dim[0].dim_value:
            constants = {tensor.name: tensor for tensor in graph.initializer}
            constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
            for node in list(graph.node):
                if node.op_type == "Reshape" and (constant := constants.get(node.input[1])) and constant.dims:
                    shape = numpy_helper.to_array(constant)
                    if shape[0] == fixed:  # In a Reshape, 0 copies the input's size on that axis.
                        node.input[1] = _add_constant(graph, f"{node.output[0]}.shape", np.array([0, *shape[1:]]))
                        del node.attribute[:]
            del graph.value_info[:]
            _drop_unused(graph)
        for value in (graph.input[0], graph.output[0]):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        return model

    def _current_model(self) -> ModelProto:
        file = self.module._loaded.file_with(self.module.weights() | self.module.statistics(), inference=True)
        if LOGITS in _producers(file.model.graph):
            _replace_activation(file.model.graph, self.card)
        return with_card(file.model, self.card)


def with_card(model: ModelProto, card: ModelCard) -> ModelProto:
    metadata = {CARD_KEY: card.to_json(), "class_names": json.dumps(card.class_names)}
    metadata |= {"thresholds": json.dumps(card.thresholds)} if card.thresholds else {}
    others = {entry.key: entry.value for entry in model.metadata_props if entry.key != "thresholds"}
    helper.set_model_props(model, others | metadata)
    return model


def load(path: Path) -> OnnxNetwork:
    file = _read_float(path)
    if (card := _read_card(file.model, path)) is None:
        raise InputError(f"{path} was not written by treadle, so its classes are unknown")
    if LOGITS in _producers(file.model.graph):
        _replace_activation(file.model.graph, card)
    return OnnxNetwork(file, card)


def _read_float(path: Path) -> files.File:
    file = files.read(path)
    if any(_QUANTISED.search(node.op_type) for node in file.model.graph.node):
        raise UnsupportedError(
            f"{path} is quantised, so it can only predict and be scored; "
            "to train, embed or export, use the run or the float file that it was made from"
        )
    return file


def _replace_activation(graph: onnx.GraphProto, card: ModelCard) -> None:
    """End the graph in the card's activation. That drops an older temperature, and what an export has added."""
    _end_at_logits(graph)
    append_activation(graph, card, graph.input[0].type.tensor_type.shape.dim[0].dim_value or "batch")
    _drop_unused(graph)


def _end_at_logits(graph: onnx.GraphProto) -> None:
    graph.output[0].name = LOGITS
    del graph.output[1:]
    del graph.node[next(index for index, node in enumerate(graph.node) if LOGITS in node.output) + 1 :]


def from_file(job: Job, path: Path) -> OnnxNetwork:
    if job.recipe.norm_layer or job.recipe.standardise_images:
        raise InputError(f"norm-layer and standardise-images do not apply to an ONNX file such as {path}")
    file = _read_float(path)
    graph, old_card = file.model.graph, _read_card(file.model, path)
    # Old files list initializers as inputs too. We drop those entries, which needs IR version 4 or later.
    initializers = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializers]
    file.model.ir_version = max(file.model.ir_version, 4)
    if len(inputs) != 1 or len(dims := list(inputs[0].type.tensor_type.shape.dim)) != 4:
        raise InputError(f"{path} needs one input, of four axes: a batch of images")
    sizes = [dim.dim_value for dim in dims[1:]]
    channels_first = old_card is None and sizes[2] not in (1, 3)
    height, width, channels = (*sizes[1:], sizes[0]) if channels_first else sizes
    notes: list[str] = []
    if old_card:
        card = old_card.for_next_run(job, path)
    else:
        input_format = InputFormat((height, width) if height and width else None, channels)
        card = ModelCard.for_job(job, str(path), input_format)
        if not job.recipe.sets_normalisation and inputs[0].type.tensor_type.elem_type == TensorProto.FLOAT:
            ones = torch.ones(dims[0].dim_value or 2, *card.shape)
            ones = ones.permute(0, 3, 1, 2) if channels_first else ones
            input_format, notes = detect_normalisation(input_format, lambda x: _first_layer_input(file.model, ones * x))
            card = ModelCard.for_job(job, str(path), input_format)
    if height and width and (height, width) != card.shape[:2]:
        raise DimensionError(f"{path} takes images of {height}x{width} only; leave out --image-size")
    batch = dims[0].dim_value or "batch"
    if old_card is None:
        _prepend_normalisation(graph, inputs[0], card, batch, channels_first=channels_first)
    elif LOGITS in _producers(graph):
        _end_at_logits(graph)
    note = _adapt_head(file.model, card, batch, old_card.names_for(card.task) if old_card else None)
    network = OnnxNetwork(file, card, [*notes, note])
    # `notes` means that the model normalises its own input. Freeze the constants that it does so with.
    if notes and (constants := network.module.weights().keys() & _before_first_layer(graph)):
        network.module.freeze(*constants)
    return network


def _first_layer(graph: onnx.GraphProto) -> NodeProto | None:
    return next((node for node in graph.node if node.op_type in _LAYER_OPS), None)


def _before_first_layer(graph: onnx.GraphProto) -> set[str]:
    first = _first_layer(graph)
    return {name for node in itertools.takewhile(lambda node: node is not first, graph.node) for name in node.input}


def _first_layer_input(model: ModelProto, images: torch.Tensor) -> torch.Tensor | None:
    if (first := _first_layer(model.graph)) is None or first.input[0] not in _producers(model.graph):
        return None
    with torch.no_grad():
        return treadle.onnx.load(model, outputs=first.input[0]).eval()(images)


def _read_card(model: ModelProto, path: Path) -> ModelCard | None:
    return next((ModelCard.read(entry.value, path) for entry in model.metadata_props if entry.key == CARD_KEY), None)


def _prepend_normalisation(
    graph: onnx.GraphProto, old: onnx.ValueInfoProto, card: ModelCard, batch: int | str, *, channels_first: bool
) -> None:
    old_input, dtype = _free_name(graph, old.name, "prepared"), old.type.tensor_type.elem_type
    _free_name(graph, _IMAGES, "own_images")
    # A model with uint8 input does its own normalisation.
    mean, std = ([0], [1]) if dtype == TensorProto.UINT8 else np.multiply([card.pixel_mean, card.pixel_std], 255)
    steps: _Steps = [
        ("Sub", [_add_constant(graph, "pixel_mean", np.array(mean, np.float32))], {}),
        ("Div", [_add_constant(graph, "pixel_std", np.array(std, np.float32))], {}),
        ("Transpose", [], {"perm": [0, 3, 1, 2] if channels_first else [0, 1, 2, 3]}),
        ("Cast", [], {"to": dtype}),
    ]
    for index, node in enumerate(_chain(graph, _IMAGES, steps, old_input)):
        graph.node.insert(index, node)
    del graph.input[:]
    graph.input.append(helper.make_tensor_value_info(_IMAGES, TensorProto.FLOAT, [batch, *card.shape]))


def _adapt_head(model: ModelProto, card: ModelCard, batch: int | str, old_classes: tuple[str, ...] | None) -> str:
    """Make the graph end in the head and activation of the card's task, and return a note for the user about it.

    `old_classes` are those of the existing head. If they are unknown, a head of the right size is kept.
    """
    graph, classes = model.graph, len(card.class_names)
    for name in (LOGITS, *_OUTPUTS):
        _free_name(graph, name, f"own_{name}")
    endings = (*_ENDINGS, "Sigmoid", *(_BOUNDED_ENDINGS if card.task == "regression" else ()))
    logits = _strip_endings(graph, graph.output[0].name, endings)
    head = _head_nodes(graph, logits)
    if not head and (inner := _strip_endings(graph, logits, (*endings, *_RESHAPES))):
        head = _head_nodes(graph, inner)
        logits = inner if head else logits
    features = head[0].input[0] if head else logits
    with torch.no_grad():
        module = treadle.onnx.load(model, outputs=[logits, features]).eval()
        logit_values, feature_values = module(noise_images(card.shape))
    width = logit_values.shape[1:].numel()
    known: tuple[str, ...] = ()
    kept = old_classes in (None, card.class_names) and width == classes and not is_softmax(logit_values)
    nodes: _Steps = [("Cast", [], {"to": TensorProto.FLOAT}), ("Flatten", [], {})]
    if not kept:
        if is_softmax(feature_values):
            raise DimensionError(f"{card.model_name} has no last Gemm or MatMul to replace for {card.outputs_text}")
        if feature_values.ndim == 4:
            nodes.insert(1, ("GlobalAveragePool", [], {}))
        in_features = feature_values.shape[1] if feature_values.ndim == 4 else feature_values.shape[1:].numel()
        new_head = LinearHead((torch.randn(in_features, classes) * 0.01).T, torch.zeros(classes))
        if feature_values.ndim == 2 and (old := _head_weights(graph, head)):
            binary = old_classes is None and (width, classes, card.task) == (1, 2, "single-label")
            known = card.class_names if binary else old_classes or ()
            new_head = (old.to_two_logits() if binary else old).for_classes(known, card.class_names) or new_head
        kernel = _add_constant(graph, "head.weight", new_head.weight.T.numpy())
        nodes.append(("Gemm", [kernel, _add_constant(graph, "head.bias", new_head.bias.numpy())], {}))
    elif logit_values.ndim == 2:
        is_float32 = graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT
        nodes = [("Identity", [], {})] if is_float32 else nodes[:1]
    graph.node.extend(_chain(graph, logits if kept else features, nodes, LOGITS))
    append_activation(graph, card, batch)
    _drop_unused(graph)
    return describe_head(card.class_names if kept else known, card)


def _head_weights(graph: onnx.GraphProto, head: Sequence[NodeProto]) -> LinearHead | None:
    stored = {tensor.name: tensor for tensor in graph.initializer}
    if not head or head[0].input[1] not in stored:
        return None
    arrays = [numpy_helper.to_array(stored[name]) for node in head for name in node.input if name in stored]
    kernel, *bias = (torch.tensor(array, dtype=torch.float32) for array in arrays)
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in head[0].attribute}
    weight = (kernel if options.get("transB") else kernel.T) * options.get("alpha", 1)
    return LinearHead.of(weight, bias[0].flatten().expand(len(weight)) * options.get("beta", 1) if bias else None)


def _chain(graph: onnx.GraphProto, source: str, steps: _Steps, result: str) -> list[NodeProto]:
    tensors = [source, *(_unique_name(graph, f"{result}.{operator.lower()}") for operator, _, _ in steps[:-1]), result]
    return [
        helper.make_node(operator, [tensors[index], *operands], [tensors[index + 1]], **attributes)
        for index, (operator, operands, attributes) in enumerate(steps)
    ]


def _strip_endings(graph: onnx.GraphProto, name: str, endings: Sequence[str] = _ENDINGS) -> str:
    """Walk back from the tensor `name` past any operators in `endings`, and return the name of the tensor reached."""
    producers = _producers(graph)
    while name in producers and producers[name].op_type in endings:
        name = producers[name].input[0]
    return name


def _head_nodes(graph: onnx.GraphProto, logits: str) -> list[NodeProto]:
    """Return the nodes of the dense layer that produces `logits`, or [] if no dense layer does."""
    producers = _producers(graph)
    if (last := producers.get(logits)) is None:
        return []
    if last.op_type == "Add":
        sources = [producers[name] for name in last.input if name in producers]
        return next(([node, last] for node in sources if node.op_type == "MatMul"), [])
    return [last] if last.op_type in ("Gemm", "MatMul") else []


def _producers(graph: onnx.GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _unique_name(graph: onnx.GraphProto, name: str) -> str:
    taken, name = {*_producers(graph), *(tensor.name for tensor in graph.initializer)}, f"treadle.{name}"
    while name in taken:
        name += "_"
    return name


def _add_constant(graph: onnx.GraphProto, name: str, value: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), _unique_name(graph, name)))
    return graph.initializer[-1].name


def _free_name(graph: onnx.GraphProto, name: str, new_name: str) -> str:
    """Rename the tensor `name` if we need that name for the input, the logits or the output. Return its final name."""
    if name not in (_IMAGES, LOGITS, *_OUTPUTS):
        return name
    new_name = _unique_name(graph, new_name)
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [new_name if other == name else other for other in names]
    for value in (*graph.output, *graph.value_info):
        value.name = new_name if value.name == name else value.name
    return new_name


def _drop_unused(graph: onnx.GraphProto) -> None:
    # Skip graphs with subgraphs (If, Loop), because a subgraph can read a tensor that is not among its node's inputs.
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    for table in (graph.initializer, graph.value_info):
        for index in reversed(range(len(table))):
            if table[index].name not in needed:
                del table[index]
