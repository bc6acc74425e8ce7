"""PopART's devices. They are only descriptions: any number can be acquired, and all run on the engine's device."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from popart.enums import DeviceConnectionType, DeviceType
from popart.errors import popart_exception

_IDS = itertools.count()
_TILES = 1472
_ENUMERATED: dict[int, "DeviceInfo"] = {}
"""The devices that `enumerateDevices` has returned, by id, so that `acquireDeviceById` can find them."""


@dataclass
class DeviceInfo:
    type: Any
    numIpus: int = 1
    tilesPerIPU: int = _TILES
    id: int = field(default_factory=_IDS.__next__)
    connectionType: Any = DeviceConnectionType.Always
    isAttached: bool = True

    def __post_init__(self) -> None:
        if self.numIpus < 1:
            raise popart_exception(f"a device needs at least 1 IPU, not {self.numIpus}")

    def attach(self) -> bool:
        self.isAttached = True
        return True

    tryAttachUntilTimeout = attach

    def detach(self) -> None:
        """Mark the device as detached. Sessions that use it keep working."""
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


class DeviceManager:
    """Creates `DeviceInfo`s. Sessions use a device's type and number of IPUs only to validate a pipeline."""

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu)

    def createIpuModelDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        return _from_options(DeviceType.IpuModel, options)

    def createSimDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        return _from_options(DeviceType.Sim, options)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _from_options(DeviceType.OfflineIpu, opts)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: Any = None,
        connectionType: Any = DeviceConnectionType.Always,
        selectionCriterion: Any = None,
    ) -> DeviceInfo:
        return DeviceInfo(DeviceType.Ipu, numIpus, tilesPerIpu or _TILES, connectionType=connectionType)

    def acquireDeviceById(
        self, id: int, pattern: Any = None, connectionType: Any = DeviceConnectionType.Always
    ) -> DeviceInfo:
        device = _ENUMERATED.get(id) or DeviceInfo(DeviceType.Ipu, id=id)
        return replace(device, connectionType=connectionType, isAttached=True)

    tryAcquireAvailableDevice = acquireAvailableDevice
    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: Any = None,
        numIpus: int = 1,
        deviceType: Any = DeviceType.Ipu,
        connectionType: Any = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        device = DeviceInfo(deviceType, numIpus, tilesPerIPU or _TILES, connectionType=connectionType, isAttached=False)
        _ENUMERATED[device.id] = device
        return [device]

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Does nothing, because attaching never waits."""


def _from_options(kind: Any, options: Mapping[str, Any]) -> DeviceInfo:
    return DeviceInfo(kind, int(options.get("numIPUs", 1)), int(options.get("tilesPerIPU") or _TILES))
