"""`IPUConfig`: the number of logical devices, and the settings that apply to every model in the process."""

import copy
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from treadle.errors import InputError, UnsupportedError, did_you_mean
from treadle.ipu.hints import CONFIG_HINTS
from treadle.ipu.options import check_int, parse_enum

__all__ = [
    "DeviceConnectionType",
    "IPUConfig",
    "MergeRemoteBuffersBehaviour",
    "SchedulingAlgorithm",
    "SelectionOrder",
    "StochasticRoundingBehaviour",
]

DeviceConnectionType = Enum("DeviceConnectionType", "ALWAYS ON_DEMAND PRE_COMPILE NEVER")
MergeRemoteBuffersBehaviour = Enum("MergeRemoteBuffersBehaviour", "MERGE NO_MERGING IF_BENEFICIAL")
SchedulingAlgorithm = Enum("SchedulingAlgorithm", "CHOOSE_BEST CLUSTERING POST_ORDER LOOK_AHEAD SHORTEST_PATH")
SelectionOrder = Enum("SelectionOrder", "AUTO ZIGZAG SNAKE HOOF")


class StochasticRoundingBehaviour(Enum):
    """ON and REPLICA_IDENTICAL_ONLY act alike, because only weight updates are rounded, and replicas share them."""

    OFF = 0
    ON = 1
    REPLICA_IDENTICAL_ONLY = 2

    @staticmethod
    def from_bool(value: bool) -> "StochasticRoundingBehaviour":
        return StochasticRoundingBehaviour(int(bool(value)))


_EFFECTIVE_FIELDS: dict[str, dict[str, Any]] = {
    "": {"allow_recompute": False, "auto_select_ipus": [], "select_ipus": []},
    "device_connection": {"type": DeviceConnectionType.ALWAYS},
    "floating_point_behaviour": {
        **dict.fromkeys(("inv", "div0", "oflo", "set_all"), False),
        "esr": StochasticRoundingBehaviour.OFF,
    },
    "norms.experimental": {"distributed_batch_norm_replica_group_size": 1},
}


@dataclass(frozen=True)
class System:
    """The settings that `configure_ipu_system` stores. `devices=None` means just enough devices for one replica."""

    devices: int | None = None
    norm_group: int = 1
    recompute: bool = False
    stochastic_rounding: bool = False
    check_numerics: bool = False
    seed: int | None = None


_system = System()


def system() -> System:
    return _system


def update_system(**changes: Any) -> None:
    global _system
    _system = replace(_system, **changes)


class _UnknownFieldError(InputError, AttributeError):
    """A misspelt `IPUConfig` field. It is also an AttributeError, so that `hasattr` and `copy` work."""


class _Section:
    """A group of `IPUConfig` fields, such as `norms`. Groups can nest. Setting an unknown field raises."""

    def __init__(self, path: str = "") -> None:
        fields = copy.deepcopy(CONFIG_HINTS.get(path, {}) | _EFFECTIVE_FIELDS.get(path, {}))
        for subsection in CONFIG_HINTS | _EFFECTIVE_FIELDS:
            parent, _, name = subsection.rpartition(".")
            if subsection and parent == path:
                fields[name] = _Section(subsection)
        vars(self).update(fields, _prefix=f"{path}." if path else "")

    def __getattr__(self, name: str) -> Any:
        prefix = vars(self).get("_prefix", "")
        raise _UnknownFieldError(f"IPUConfig has no field {prefix}{name}{did_you_mean(name, vars(self))}")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(self, name), _Section):
            raise InputError(f"{self._prefix}{name} is a section of IPUConfig; set its fields")
        vars(self)[name] = value


class IPUConfig(_Section):
    """Set its fields, then call `configure_ipu_system`. A misspelt field raises `ValueError`."""

    def __init__(self) -> None:
        super().__init__()

    def configure_ipu_system(self, device: str = "cpu") -> None:
        """Apply these settings to every later `fit`, `evaluate` and `predict`. It may be called again."""
        if self.select_ipus != []:
            raise UnsupportedError("select_ipus names physical IPUs; give their number in auto_select_ipus")
        connection = parse_enum(DeviceConnectionType, self.device_connection.type, "device_connection.type")
        if connection in (DeviceConnectionType.PRE_COMPILE, DeviceConnectionType.NEVER):
            raise UnsupportedError(f"device_connection.type={connection.name} compiles for an IPU without running")
        counts = self.auto_select_ipus if isinstance(self.auto_select_ipus, (list, tuple)) else [self.auto_select_ipus]
        if len(counts) > 1:
            raise UnsupportedError(f"auto_select_ipus={counts} asks for several TensorFlow devices; give one number")
        group = self.norms.experimental.distributed_batch_norm_replica_group_size
        floats = self.floating_point_behaviour
        rounding = floats.esr if not isinstance(floats.esr, bool) else StochasticRoundingBehaviour.from_bool(floats.esr)
        rounding = parse_enum(StochasticRoundingBehaviour, rounding, "floating_point_behaviour.esr")
        update_system(
            devices=check_int(counts[0], "auto_select_ipus", minimum=1) if counts else None,
            norm_group=check_int(group, "distributed_batch_norm_replica_group_size", minimum=1),
            recompute=bool(self.allow_recompute),
            stochastic_rounding=bool(floats.set_all or rounding is not StochasticRoundingBehaviour.OFF),
            check_numerics=bool(floats.set_all or floats.inv or floats.div0 or floats.oflo),
        )
