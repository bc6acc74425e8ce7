"""Which device runs, with torch's answers on a Mac simulated."""

import os
import subprocess
import sys
from importlib import resources

import pytest
import torch
import yaml
from torch import nn

from treadle import InputError
from treadle.engine import hardware
from treadle.engine.compile import can_compile_for
from treadle.engine.core import KeyedRNG, TorchDispatchMode, constant, make_key

MPS, CPU = torch.device("mps", 0), torch.device("cpu")


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)


def test_a_mac_uses_its_gpu_in_float32_without_inductor(mac, monkeypatch):
    monkeypatch.setattr(hardware, "has_amx", lambda: True)
    assert hardware.device_for("32.32") == MPS
    assert hardware.fastest_precision(MPS) == "32.32"
    assert not can_compile_for(MPS)


def test_a_mac_uses_its_cpu_for_float64(mac):
    assert hardware.device_for("64.64") == CPU
    with pytest.raises(InputError, match="mps has no float64"):
        hardware.device_for("64.64", "mps")


@pytest.mark.parametrize(("name", "value"), [("WORLD_SIZE", "2"), ("TREADLE_DEVICE", "cpu")])
def test_a_mac_uses_its_cpu_for_several_processes_or_on_request(name, value, mac, monkeypatch):
    monkeypatch.setenv(name, value)
    assert hardware.default_device() == CPU


KERAS_MODEL = "import treadle.keras, keras; print(keras.layers.Dense(1)(keras.ops.ones((1, 1))).device)"
SCRIPT = """
from treadle.compat.importing import install
install()
import tensorflow as tf
print((tf.constant(1) / 2).device)
"""


@pytest.mark.long
@pytest.mark.parametrize(("code", "variables"), [(KERAS_MODEL, {"TREADLE_DEVICE": "cpu"}), (SCRIPT, {})])
def test_keras_on_a_mac_uses_the_cpu_on_request_and_under_treadle_run(code, variables):
    mac = "import torch; torch.cuda.is_available, torch.backends.mps.is_available = bool, lambda: True\n"
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_DEVICE")} | variables
    done = subprocess.run([sys.executable, "-c", mac + code], env=environment, capture_output=True, text=True)
    assert done.stdout == "cpu\n", done.stderr


@pytest.mark.parametrize("name", ["gpu", "xpu", "cpu:1", "meta", "two words"])
def test_a_device_that_is_not_there_is_refused(name, monkeypatch):
    monkeypatch.setenv("TREADLE_DEVICE", name)
    with pytest.raises(InputError, match=f"TREADLE_DEVICE={name} is not a device"):
        hardware.default_device()


def test_float16_asks_nothing_of_a_torch_without_onednn(mac, monkeypatch, warned):
    def unregistered():
        raise NotImplementedError

    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", unregistered)
    hardware.warn_if_slow.__wrapped__(torch.float16, CPU)
    assert warned() == []


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.seen.add((func.overloadpacket.__name__, result.dtype))
        return result


def test_the_random_numbers_need_only_operators_and_dtypes_that_mps_has():
    x, key = torch.ones(4), make_key(0)
    with Recorder() as recorder, KeyedRNG(key):
        nn.functional.dropout(x) + torch.randn(4) + torch.rand(4)
    table = resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    keys = {}
    for entry in yaml.load(table, yaml.CSafeLoader):
        keys.setdefault(entry["func"].partition("(")[0].partition(".")[0].removesuffix("_"), []).extend(
            entry.get("dispatch", ())
        )
    for name, dtype in recorder.seen:
        kernels = {key for entry in keys[name.removesuffix("_")] for key in entry.split(", ")}
        assert "MPS" in kernels or "CPU" not in kernels, name
        assert dtype in (torch.int64, torch.float32, torch.bool)


def test_a_constant_is_made_once_for_each_value_and_dtype():
    x = torch.ones(1)
    with torch.inference_mode():
        first = constant([0.1, 2], x)
    with Recorder() as recorder:
        assert constant((0.1, 2), x) is first
        others = constant([0.1, 2], x, torch.float64), constant([[2**62 + 1]], x, torch.int64), constant(3, x)
    assert not recorder.seen
    assert not first.is_inference()
    assert [other.tolist() for other in others] == [[0.1, 2], [[2**62 + 1]], 3]
