"""The `test_util` module of PopART's tests."""

from typing import TypeVar

import popart

__all__ = ["create_test_device", "ipu_available", "requires_ipu", "requires_ipu_model"]

_Test = TypeVar("_Test")


def create_test_device(numIpus: int = 1, *args: object, **kwargs: object) -> popart.DeviceInfo:
    """The other arguments are those of `acquireAvailableDevice`."""
    return popart.DeviceManager().acquireAvailableDevice(numIpus, *args, **kwargs)  # type: ignore[arg-type]


def ipu_available(numIPUs: int = 1) -> bool:
    return bool(popart.DeviceManager().enumerateDevices(numIpus=numIPUs))


def requires_ipu(test: _Test) -> _Test:
    """Any machine has as many logical devices as a test asks for."""
    return test


requires_ipu_model = requires_ipu
