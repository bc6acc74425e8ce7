"""What a loaded file consists of, and how trained tensors go back into it."""

import copy
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from onnx import NodeProto, TensorProto
from torch import Tensor

from treadle.errors import InputError
from treadle.onnx.files import File
from treadle.onnx.graph import Node
from treadle.onnx.parse import check_supported, parse
from treadle.onnx.tensors import Stored
from treadle.onnx.values import Known, on_host
from treadle.onnx.weights import find_statistics, find_weights

log = logging.getLogger("treadle")


class Content:
    """The graph that `outputs` need, and its tensors by kind. `promoted` are weights whatever they look like.

    The weights and statistics go into `trained`. Only their names are kept here, so that there is one copy.
    """

    def __init__(
        self, file: File, outputs: Sequence[str] | None, promoted: Collection[str], trained: dict[str, Tensor]
    ) -> None:
        self._outputs = outputs
        self.graph, stored = parse(file.model, outputs)
        if not self.graph.outputs:
            raise InputError("the graph has no outputs; name some tensors with outputs=")
        check_supported(self.graph)
        needed = set(self.graph.captured)
        with on_host():
            tensors = {name: place.read() for name, place in stored.items() if name in needed}
        floats = {name: x for name, x in tensors.items() if x.is_floating_point() and stored[name].writable}
        self.statistics, fixed = find_statistics(self.graph, floats)
        weights = {
            *find_weights(
                self.graph, floats, {name for name in floats if stored[name].in_node}, file.model.producer_name
            ),
            *promoted,
        }
        weights.difference_update(self.statistics)
        self.weights = [name for name in floats if name in weights]
        trained |= {name: tensors.pop(name) for name in (*self.weights, *self.statistics)}
        self.constants = {name: Known(tensor) for name, tensor in tensors.items()}
        self.fixed = [name for node in fixed for name in node.inputs[3:]]
        """The statistics that cannot move, because they are computed or shared."""
        self.training = any(map(self._trains, self.graph.walk()))
        self.norms = [node for node in self.graph.walk() if node.op_type == "BatchNormalization"]
        resting = [node for node in self.norms if not self._trains(node)]
        self.frozen = [name for node in resting for name in node.inputs[3:] if len(resting) < len(self.norms)]
        """The statistics of batch norms that were in eval mode, in a model that was exported for training."""
        self.reshape_to_one = next(filter(self._reshapes_to_one, self.graph.nodes), None)
        if fixed:
            log.warning(
                "%s has no statistics of its own, so it always runs as in eval mode (%d such)", fixed[0], len(fixed)
            )

        copied = {id(place.proto) for place in stored.values() if place.copied_by}
        for name in trained:
            if id(stored[name].proto) not in copied:
                stored[name].release()
        # Protobuf gives memory back only when a whole message goes.
        self._file = copy.deepcopy(file)

    def file_with(self, tensors: Mapping[str, Tensor], *, inference: bool) -> File:
        """Return a copy of the file that has these tensors' values and, for `inference`, no node in training mode."""
        model = copy.deepcopy(self._file.model)
        _, stored = parse(model, self._outputs)
        # An Identity node that stands for a weight stays, unless the two have come to differ.
        copies = {
            name: tensors[name] if name in tensors else place.read()
            for name, place in stored.items()
            if place.copied_by
        }
        for name, tensor in tensors.items():
            if name not in copies:
                stored[name].write(tensor)
        for name, tensor in copies.items():
            place = stored[name]
            if not torch.equal(source := place.read(), tensor.to(source)):
                assert isinstance(place.proto, TensorProto)
                assert place.copied_by is not None
                own = model.graph.initializer.add()
                own.CopyFrom(place.proto)
                own.name = name
                Stored(name, own).write(tensor)
                model.graph.node.remove(place.copied_by)
        if inference:
            _stop_training([*model.graph.node, *(node for function in model.functions for node in function.node)])
            parse(model)  # It raises if anything reads an output that only training has.
        return File(model, self._file.external)

    def _trains(self, node: Node) -> bool:
        if node.op_type == "Dropout" and (mode := self.constants.get("".join(node.inputs[2:]))):
            return any(mode.numbers)
        return node.op_type == "BatchNormalization" and bool(node.attributes.get("training_mode") or node.outputs[1:])

    def _reshapes_to_one(self, node: Node) -> bool:
        shape = self.constants.get(node.inputs[1]) if node.op_type == "Reshape" else None
        return shape is not None and shape.numbers[:1] == [1] and node.inputs[0] in self.graph.makers


def _stop_training(nodes: Iterable[NodeProto]) -> None:
    for node in nodes:
        _stop_training(inner for attribute in node.attribute for inner in attribute.g.node)
        if node.op_type == "Dropout":
            del node.input[2:]
        elif node.op_type == "BatchNormalization":
            del node.output[1:]
            for attribute in [attribute for attribute in node.attribute if attribute.name == "training_mode"]:
                node.attribute.remove(attribute)
