"""Tracks which pipeline ranks own each weight and buffer."""

from collections.abc import Iterable

import torch
from torch import Tensor

from treadle.engine.core import Tensors
from treadle.engine.distributed import Mesh
from treadle.engine.optim import Optimizer
from treadle.engine.step import ModelTensors
from treadle.errors import UnsupportedError


class Ownership:
    """A tensor is owned by every pipeline rank whose stages use it in training, and all owners apply the same update.

    The other ranks keep a stale copy on the CPU, which `broadcast_weights` refreshes before the caller can read it.
    """

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._mesh, self._device = mesh, device
        self._owners: dict[str, set[int]] = {}
        self._pending: set[tuple[str, int]] = set()  # New (name, owner) pairs, which other processes may not know.
        self._used_locally: set[str] = set()

    def record_use(self, names: Iterable[str], rank: int, *, training: bool) -> None:
        names = set(names)
        if rank == self._mesh.pipeline_rank:
            self._used_locally |= names
        if training:
            self._pending |= {(name, rank) for name in names if rank not in self._owners.get(name, ())}

    def move_tensors(self, model: ModelTensors, *, offload: bool) -> None:
        """Move the model to the device. With `offload`, tensors that only other ranks use go to the CPU instead."""
        remote = {*self._owners, *(name for name, _ in self._pending)} - self._used_locally if offload else set()
        for name, tensor in (model.weights | model.state).items():
            if tensor.device != (device := torch.device("cpu") if name in remote else self._device):
                tensor.data = tensor.data.to(device)

    def reduce_gradients(self, weights: Tensors, gradients: Tensors, optimizer: Optimizer) -> tuple[Tensors, Tensors]:
        """Return the weights that this rank owns, and their gradients summed over all replicas and owners."""
        mesh = self._mesh
        self.record_use(gradients, mesh.pipeline_rank, training=True)
        if mesh.world.any(bool(self._pending)):
            self._sync_owners()
        shared = {name for name, ranks in self._owners.items() if len(ranks) > 1}
        sums = mesh.replica_group.all_reduce({name: value for name, value in gradients.items() if name not in shared})
        if shared:
            sums |= mesh.world.all_reduce({name: value for name, value in gradients.items() if name in shared})
        optimizer.distributed_norm = self._global_norm
        optimizer.keep_owned_state(weights, self._owned(weights))
        return self._owned(weights), self._owned(sums)

    def _owned(self, tensors: Tensors) -> Tensors:
        """Return the tensors that this rank owns. All ranks own an unused weight, since an optimizer may decay it."""
        rank = self._mesh.pipeline_rank
        return {name: tensor for name, tensor in tensors.items() if rank in self._owners.get(name, [rank])}

    def _global_norm(self, norms: dict[str, Tensor]) -> Tensor:
        group, zero = self._mesh.pipeline_group, torch.zeros((), dtype=torch.float64, device=self._device)
        squares = [norm.double() ** 2 / len(self._owners.get(name, range(group.size))) for name, norm in norms.items()]
        return group.traceable_all_reduce(sum(squares, zero)).sqrt()

    def broadcast_weights(self, model: ModelTensors, optimizer: Optimizer) -> None:
        """Give every rank the whole model, and the optimizer's slots if it keeps them for all weights."""
        slots, group = optimizer.slots(), self._mesh.pipeline_group
        trained = {name: weight for name, weight in model.weights.items() if weight.requires_grad}
        tensors = trained | model.state
        sources = {name: min(self._owners[name]) for name in tensors if name in self._owners}
        for rank in range(group.size):
            names = [name for name in sources if sources[name] == rank]
            group.broadcast([tensor for name in names for tensor in (tensors[name], *slots.get(name, ()))], rank)
        group.broadcast(slots.get("", []), min((sources[name] for name in trained if name in sources), default=0))

    def _sync_owners(self) -> None:
        claims = set().union(*self._mesh.world.all_gather(self._pending))
        # Refuse a new owner of an owned tensor: it lacks the optimizer state and the updates since the last broadcast.
        for name, rank in (claim for claim in sorted(claims) if claim[0] in self._owners):
            raise UnsupportedError(
                f"the stages on device {rank} have started to use {name}, which device {min(self._owners[name])} "
                "has been updating; map the stages that use it to one device"
            )
        for name, rank in claims:
            self._owners.setdefault(name, set()).add(rank)
        self._pending = set()
