"""What a loaded file consists of, and how trained tensors go back into it."""

import copy
import logging
from collections.abc import Collection, Mapping, Sequence

import torch
from onnx import TensorProto
from torch import Tensor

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
        self._file, self._outputs = file, outputs
        self.graph, stored = parse(file.model, outputs)
        check_supported(self.graph)
        needed = set(self.graph.captured)
        with on_host():
            tensors = {name: place.read() for name, place in stored.items() if name in needed}
        floats = {name: x for name, x in tensors.items() if x.is_floating_point() and stored[name].writable}
        self.statistics, fixed = find_statistics(self.graph, floats)
        weights = {*find_weights(self.graph, floats, {name for name in floats if stored[name].in_node}), *promoted}
        weights.difference_update(self.statistics)
        self.weights = [name for name in floats if name in weights]
        trained |= {name: tensors.pop(name) for name in (*self.weights, *self.statistics)}
        self.constants = {name: Known(tensor) for name, tensor in tensors.items()}
        self.fixed = [name for node in fixed for name in node.inputs[3:]]
        """The statistics that cannot move, because they are computed or shared."""
        self.training = any(map(self._trains, self.graph.walk()))
        self.reshape_to_one = next(filter(self._reshapes_to_one, self.graph.nodes), None)
        if fixed:
            log.warning(
                "%s has no statistics of its own, so it always runs as in eval mode (%d such)", fixed[0], len(fixed)
            )

        copied = {id(place.proto) for place in stored.values() if place.copied_by}
        for name in trained:
            if id(stored[name].proto) not in copied:
                stored[name].release()

    def file_with(self, tensors: Mapping[str, Tensor]) -> File:
        """Return a copy of the file that has these tensors' values."""
        model = copy.deepcopy(self._file.model)
        _, stored = parse(model, self._outputs)
        # An Identity node that stands for a weight stays, unless the two have come to differ.
        copies = {name: tensors.get(name, place.read()) for name, place in stored.items() if place.copied_by}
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
        return File(model, self._file.external)

    def _trains(self, node: Node) -> bool:
        if node.op_type == "Dropout" and (mode := self.constants.get("".join(node.inputs[2:]))):
            return any(mode.numbers)
        return node.op_type == "BatchNormalization" and bool(node.attributes.get("training_mode") or node.outputs[1:])

    def _reshapes_to_one(self, node: Node) -> bool:
        shape = self.constants.get(node.inputs[1]) if node.op_type == "Reshape" else None
        return shape is not None and shape.numbers[:1] == [1] and node.inputs[0] in self.graph.makers
