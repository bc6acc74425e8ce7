"""Devices, patterns, exceptions, logging and the version."""

import logging

import pytest

import popart


def test_a_device_has_what_was_asked_for():
    manager = popart.DeviceManager()
    manager.setOnDemandAttachTimeout(10)
    model = manager.createIpuModelDevice({"numIPUs": "4", "tilesPerIPU": 20, "ipuVersion": "ipu2"})
    assert (model.type, model.numIpus, model.tilesPerIPU) == (popart.DeviceType.IpuModel, 4, 20)
    assert manager.createSimDevice({"tilesPerIPU": None}).tilesPerIPU > 0
    assert manager.createCpuDevice().type == popart.DeviceType.Cpu
    with manager.acquireAvailableDevice(
        numIpus=64,
        tilesPerIpu=0,
        pattern=popart.SyncPattern.Full,
        connectionType=popart.DeviceConnectionType.OnDemand,
        selectionCriterion=popart.DeviceSelectionCriterion.Random,
    ) as device:
        assert device.numIpus == 64
    assert not device.isAttached
    assert device.attach()


def test_a_listed_device_can_be_acquired_by_id():
    [listed] = popart.DeviceManager().enumerateDevices(numIpus=4)
    device = popart.DeviceManager().acquireDeviceById(listed.id)
    assert (device.id, device.numIpus, device.isAttached) == (listed.id, 4, True)


def test_a_device_needs_an_ipu():
    with pytest.raises(popart.popart_exception, match="at least 1 IPU, not 0"):
        popart.DeviceManager().createIpuModelDevice({"numIPUs": 0})


@pytest.mark.parametrize("name", ["PreUniRepl", "PostNRepl", "SoftMaxGradDirect", "OpToIdentity", "InPlace"])
def test_patterns_follow_their_level_or_list(name):
    level = popart.PatternsLevel
    on = [popart.Patterns(), popart.Patterns(level.Default), popart.Patterns(level.All), popart.Patterns([name])]
    off = [popart.Patterns(level.NoPatterns), popart.Patterns(["Other"]), popart.Patterns().enablePattern(name, False)]
    assert [getattr(patterns, name) for patterns in on + off] == [True] * 4 + [False] * 3
    setattr(off[0], name, True)
    assert off[0].enableRuntimeAsserts(False).isPatternEnabled(name)


def test_exceptions_derive_from_three_base_classes():
    for kind in (popart.popart_runtime_error, popart.popart_internal_exception, popart.OutOfMemoryException):
        assert kind.__bases__ == (popart.popart_exception,)
    for root in (popart.popart_exception, popart.poplibs_exception, popart.poplar_exception):
        assert root.__bases__ == (Exception,)
    assert popart.poplar_application_runtime_error.__mro__[1:3] == (
        popart.poplar_runtime_error,
        popart.poplar_exception,
    )


def test_a_logger_takes_popart_levels():
    logger = popart.getLogger("devices")
    logger.setLevel("TRACE")
    assert logger.isEnabledFor(logging.DEBUG - 1)
    logger.setLevel("OFF")
    assert not logger.isEnabledFor(logging.CRITICAL)
    logger.setLevel(logging.NOTSET)
    with pytest.raises(popart.popart_exception, match="'LOUD' is no logging level"):
        logger.setLevel("LOUD")


def test_the_version_string_has_the_number_and_the_hash():
    major, minor, point = popart.versionNumber()
    assert popart.versionString() == f"{major}.{minor}.{point} ({popart.packageHash()})"
