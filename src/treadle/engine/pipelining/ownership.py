"""Which processes of a pipeline have which weights and state."""

from collections.abc import Iterable

import torch
from torch import Tensor

from treadle.engine.core import Tensors
from treadle.engine.distributed import Mesh
from treadle.engine.optim import Optimizer
from treadle.engine.step import ModelTensors
from treadle.errors import UnsupportedError


class Ownership:
    """A tensor is held by each device whose stages use it in training, and those all update it alike.

    The others keep a copy on the host, which is brought up to date when the caller is about to look.
    """

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._mesh = mesh
        self._device = device
        self._holders: dict[str, set[int]] = {}
        self._unreported: set[tuple[str, int]] = set()
        self._read_here: set[str] = set()

    def note(self, names: Iterable[str], device: int, *, training: bool) -> None:
        names = set(names)
        if device == self._mesh.device:
            self._read_here |= names
        if training:
            self._unreported |= {(name, device) for name in names if device not in self._holders.get(name, ())}

    def place(self, model: ModelTensors, *, whole: bool = False) -> None:
        """Keep on the device what this process may read or, for a rehearsal, everything."""
        elsewhere = set() if whole else {*self._holders, *(name for name, _ in self._unreported)} - self._read_here
        for name, tensor in (model.weights | model.state).items():
            if tensor.device != (device := torch.device("cpu") if name in elsewhere else self._device):
                tensor.data = tensor.data.to(device)

    def prepare(self, weights: Tensors, gradients: Tensors, optimizer: Optimizer) -> tuple[Tensors, Tensors]:
        """Return this process's weights, and their gradients summed over all that hold them."""
        mesh = self._mesh
        self.note(gradients, mesh.device, training=True)
        if mesh.world.any(bool(self._unreported)):
            self._agree()
        shared = {name for name, devices in self._holders.items() if len(devices) > 1}
        sums = mesh.replica_group.all_reduce({name: value for name, value in gradients.items() if name not in shared})
        if shared:
            sums |= mesh.world.all_reduce({name: value for name, value in gradients.items() if name in shared})
        optimizer.joint_norm = self._joint_norm
        optimizer.drop_foreign_state(weights, self._own(weights))
        return self._own(weights), self._own(sums)

    def _own(self, tensors: Tensors) -> Tensors:
        """What no stage uses is everyone's, since an optimizer may still decay it."""
        device = self._mesh.device
        return {name: tensor for name, tensor in tensors.items() if device in self._holders.get(name, [device])}

    def _joint_norm(self, norms: dict[str, Tensor]) -> Tensor:
        """Return the L2 norm over all stages, given that of each gradient here."""
        pipeline_group = self._mesh.pipeline_group
        squares = [
            norm.double() ** 2 / len(self._holders.get(name, range(pipeline_group.size)))
            for name, norm in norms.items()
        ]
        return pipeline_group.traceable_all_reduce(
            sum(squares, torch.zeros((), dtype=torch.float64, device=self._device))
        ).sqrt()

    def broadcast_weights(self, model: ModelTensors, optimizer: Optimizer) -> None:
        """Give every process the whole model, with the slots of an optimizer that has them for all weights."""
        slots, pipeline_group = optimizer.slots(), self._mesh.pipeline_group
        trained = {name: weight for name, weight in model.weights.items() if weight.requires_grad}
        moving = trained | model.state
        first = {name: min(self._holders[name]) for name in moving if name in self._holders}
        for device in range(pipeline_group.size):
            names = [name for name in first if first[name] == device]
            pipeline_group.broadcast(
                [tensor for name in names for tensor in (moving[name], *slots.get(name, ()))], device
            )
        pipeline_group.broadcast(slots.get("", []), min((first[name] for name in trained if name in first), default=0))

    def _agree(self) -> None:
        news = set().union(*self._mesh.world.all_gather(self._unreported))
        # It would lack the optimizer's state, and the updates of this execution.
        for name, device in (new for new in sorted(news) if new[0] in self._holders):
            raise UnsupportedError(f"the stages on device {device} have begun to use {name}, which is another's")
        for name, device in news:
            self._holders.setdefault(name, set()).add(device)
        self._unreported = set()
