"""Splits an ONNX file into a graph, weights, statistics and constants, and writes trained tensors back into it."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from onnx import NodeProto, TensorProto
from torch import Tensor

from treadle.errors import InputError
from treadle.onnx.files import File
from treadle.onnx.graph import Node, walk_protos
from treadle.onnx.parse import check_supported, parse
from treadle.onnx.tensors import StoredTensor
from treadle.onnx.values import Static, outside_trace
from treadle.onnx.weights import find_statistics, find_weights


class LoadedModel:
    """A file's graph, pruned to what `outputs` need. `forced_weights` are weights whatever `find_weights` decides.

    The weights and statistics are added to `trainable`. Only their names are kept here, to avoid a second copy.
    """

    def __init__(
        self, file: File, outputs: Sequence[str] | None, forced_weights: Collection[str], trainable: dict[str, Tensor]
    ) -> None:
        self._outputs = outputs
        self.pruned = outputs is not None and set(outputs) != {value.name for value in file.model.graph.output}
        self.graph, stored = parse(file.model, outputs)
        if not self.graph.outputs:
            raise InputError("the graph has no outputs; name some tensors with outputs=")
        check_supported(self.graph)
        needed = set(self.graph.captured)
        with outside_trace():
            tensors = {name: entry.read() for name, entry in stored.items() if name in needed}
        floats = {name: x for name, x in tensors.items() if x.is_floating_point() and stored[name].writable}
        self.statistics, self.fixed_norms = find_statistics(self.graph, floats)
        in_nodes = {name for name in floats if stored[name].is_constant_node}
        weights = {*find_weights(self.graph, floats, in_nodes, file.model.producer_name), *forced_weights}
        self.weights = [name for name in floats if name in weights and name not in self.statistics]
        trainable |= {name: tensors.pop(name) for name in (*self.weights, *self.statistics)}
        self.constants = {name: Static(tensor) for name, tensor in tensors.items()}
        self.fixed_statistics = list(dict.fromkeys(name for node in self.fixed_norms for name in node.inputs[3:]))
        """Batch norm statistics that cannot be updated, because the graph computes or shares them."""
        self.training = any(map(self._is_training, self.graph.walk()))
        self.batch_norms = [node for node in self.graph.walk() if node.op_type == "BatchNormalization"]
        in_eval = [node for node in self.batch_norms if not self._is_training(node)]
        self.frozen = [name for node in in_eval for name in node.inputs[3:] if len(in_eval) < len(self.batch_norms)]
        """Statistics that start frozen: those of batch norms exported in eval mode while others were training."""
        self.batch_one_reshape = next(filter(self._reshapes_to_one, self.graph.nodes), None)

        copied = {id(entry.proto) for entry in stored.values() if entry.tied_by}
        for name in trainable:
            if id(stored[name].proto) not in copied:
                stored[name].release()
        # Keep a copy and drop the original, because protobuf frees released bytes only along with the whole message.
        self._file = copy.deepcopy(file)

    def file_with(self, tensors: Mapping[str, Tensor], *, inference: bool) -> File:
        """Return a copy of the file that has these tensors' values and, for `inference`, no node in training mode."""
        model = copy.deepcopy(self._file.model)
        _, stored = parse(model, self._outputs)
        # Keep the Identity node that ties two weights, unless training has made their values differ.
        tied = [name for name, entry in stored.items() if entry.tied_by]
        copies = {name: tensors[name] if name in tensors else stored[name].read() for name in tied}
        for name, tensor in tensors.items():
            if name not in copies:
                stored[name].write(tensor)
        for name, tensor in copies.items():
            entry = stored[name]
            if not torch.equal(source := entry.read(), tensor.to(source)):
                assert isinstance(entry.proto, TensorProto)
                assert entry.tied_by is not None
                untied = model.graph.initializer.add()
                untied.CopyFrom(entry.proto)
                untied.name = name
                StoredTensor(name, untied).write(tensor)
                model.graph.node.remove(entry.tied_by)
        if inference:
            _set_eval_mode([*model.graph.node, *(node for function in model.functions for node in function.node)])
            parse(model)  # Raises if a node reads an output that exists only in training mode.
        return File(model, self._file.external)

    def _is_training(self, node: Node) -> bool:
        if node.op_type == "Dropout" and (mode := self.constants.get("".join(node.inputs[2:]))):
            return any(mode.numbers)
        return node.op_type == "BatchNormalization" and bool(node.attributes.get("training_mode") or node.outputs[1:])

    def _reshapes_to_one(self, node: Node) -> bool:
        shape = self.constants.get(node.inputs[1]) if node.op_type == "Reshape" else None
        return shape is not None and shape.numbers[:1] == [1] and node.inputs[0] in self.graph.producers


def _set_eval_mode(nodes: Iterable[NodeProto]) -> None:
    for node in walk_protos(nodes):
        if node.op_type == "Dropout":
            del node.input[2:]
        elif node.op_type == "BatchNormalization":
            del node.output[1:]
            for attribute in [attribute for attribute in node.attribute if attribute.name == "training_mode"]:
                node.attribute.remove(attribute)
