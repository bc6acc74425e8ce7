"""The `test_util` module of PopART's tests."""

from typing import Any

import popart

__all__ = ["create_test_device", "ipu_available", "requires_ipu", "requires_ipu_model"]


def create_test_device(numIpus: int = 1, *args: Any, **kwargs: Any) -> popart.DeviceInfo:
    return popart.DeviceManager().acquireAvailableDevice(numIpus, *args, **kwargs)


def ipu_available(numIPUs: int = 1) -> bool:
    return bool(popart.DeviceManager().enumerateDevices(numIpus=numIPUs))


def requires_ipu(test: Any) -> Any:
    """Never skips the test: any machine can provide as many logical devices as it needs."""
    return test


requires_ipu_model = requires_ipu
