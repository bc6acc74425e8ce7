"""Which processes of a pipeline have which weights and state."""

from collections.abc import Iterable

import torch
from torch import Tensor

from treadle.engine.core import Tensors
from treadle.engine.distributed import Team
from treadle.engine.optim import Optimizer
from treadle.engine.step import Held
from treadle.errors import UnsupportedError


class Holdings:
    """A tensor is held by each device whose stages use it in training, and those all update it alike.

    The others keep a copy on the host, which is brought up to date when the caller is about to look.
    """

    def __init__(self, team: Team, device: torch.device) -> None:
        self._team = team
        self._device = device
        self._holders: dict[str, set[int]] = {}
        self._unreported: set[tuple[str, int]] = set()
        self._read_here: set[str] = set()

    def note(self, names: Iterable[str], device: int, *, training: bool) -> None:
        names = set(names)
        if device == self._team.device:
            self._read_here |= names
        if training:
            self._unreported |= {(name, device) for name in names if device not in self._holders.get(name, ())}

    def place(self, held: Held, *, whole: bool = False) -> None:
        """Keep on the device what this process may read or, for a rehearsal, everything."""
        elsewhere = set() if whole else {*self._holders, *(name for name, _ in self._unreported)} - self._read_here
        for name, tensor in (held.weights | held.state).items():
            if tensor.device != (device := torch.device("cpu") if name in elsewhere else self._device):
                tensor.data = tensor.data.to(device)

    def prepare(self, weights: Tensors, gradients: Tensors, optimizer: Optimizer) -> tuple[Tensors, Tensors]:
        """Return this process's weights, and their gradients summed over all that hold them."""
        team = self._team
        self.note(gradients, team.device, training=True)
        if team.everyone.any(bool(self._unreported)):
            self._agree()
        shared = {name for name, devices in self._holders.items() if len(devices) > 1}
        sums = team.peers.total({name: value for name, value in gradients.items() if name not in shared})
        if shared:
            sums |= team.everyone.total({name: value for name, value in gradients.items() if name in shared})
        optimizer.joint_norm = self._joint_norm
        optimizer.confine(weights, self._own(weights))
        return self._own(weights), self._own(sums)

    def _own(self, tensors: Tensors) -> Tensors:
        """What no stage uses is everyone's, since an optimizer may still decay it."""
        device = self._team.device
        return {name: tensor for name, tensor in tensors.items() if device in self._holders.get(name, [device])}

    def _joint_norm(self, norms: dict[str, Tensor]) -> Tensor:
        """Return the L2 norm over all stages, given that of each gradient here."""
        chain = self._team.chain
        squares = [norm.double() ** 2 / len(self._holders.get(name, range(chain.size))) for name, norm in norms.items()]
        return chain.summed(sum(squares, torch.zeros((), dtype=torch.float64, device=self._device))).sqrt()

    def publish(self, held: Held, optimizer: Optimizer) -> None:
        """Give every process the whole model, with the slots of an optimizer that has them for all weights."""
        slots, chain = optimizer.slots(), self._team.chain
        trained = {name: weight for name, weight in held.weights.items() if weight.requires_grad}
        moving = trained | held.state
        first = {name: min(self._holders[name]) for name in moving if name in self._holders}
        for device in range(chain.size):
            names = [name for name in first if first[name] == device]
            chain.broadcast([tensor for name in names for tensor in (moving[name], *slots.get(name, ()))], device)
        chain.broadcast(slots.get("", []), min((first[name] for name in trained if name in first), default=0))

    def _agree(self) -> None:
        news = set().union(*self._team.everyone.gather(self._unreported))
        # It would lack the optimizer's state, and the updates of this execution.
        for name, device in (new for new in sorted(news) if new[0] in self._holders):
            raise UnsupportedError(f"the stages on device {device} have begun to use {name}, which is another's")
        for name, device in news:
            self._holders.setdefault(name, set()).add(device)
        self._unreported = set()
