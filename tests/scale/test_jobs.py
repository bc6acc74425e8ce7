"""`treadle train` on several processes and hosts, and what happens when one of them is stopped."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import keras
import numpy as np
import pytest

from treadle.cli.main import main
from treadle.engine import checkpoint

EPOCH = 150
FLAGS = ["--model-name=toy_model_bn", "--precision=64.64", "--compile=off", "--batch-size=8", "--epochs=3"]
FLAGS += [f"--weight-updates-per-epoch={EPOCH}", "--validation-micro-batch-size=300"]
FLAGS += ["--optimizer=sgd", "--learning-rate=0.0125"]  # Over 450 updates, Muon magnifies rounding to about 1e-9.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform != "linux", reason="the tests find the workers in /proc"),
]


def final_weights_and_metrics(run):
    content = checkpoint.read(run / "checkpoints" / f"update-{3 * EPOCH:09d}")
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    logged = [[record[key] for key in ("updates", "loss", "validation_accuracy")] for record in records]
    return np.concatenate([*(tensor.flatten() for tensor in content["model"].values()), np.ravel(logged)])


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    assert main(["train", *FLAGS, "--run-dir", str(run), "--processes", "1"]) == 0
    return run


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@contextmanager
def started(command, log, **environment):
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=ENVIRONMENT | environment)
    try:
        yield process
    finally:
        if process.poll() is None:
            for pid in (*children(process), process.pid):
                os.kill(pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())


def train(*flags):
    return [sys.executable, "-m", "treadle", "train", *map(str, flags)]


def checkpoint_exists(run, updates):
    return (run / "checkpoints" / f"update-{updates:09d}" / "checkpoint.json").exists


def test_a_run_resumes_after_sigterm_and_after_a_lost_worker_and_finishes_as_a_pipeline(reference_run, tmp_path):
    run, logs = tmp_path / "run", [tmp_path / f"{number}.log" for number in range(3)]
    with started(train(*FLAGS, "--run-dir", run, "--processes", 2), logs[0]) as job:
        wait_for(checkpoint_exists(run, EPOCH))
        job.terminate()
        assert job.wait(60) == 128 + signal.SIGTERM
    stopped_at = int(max((run / "checkpoints").iterdir()).name[-9:])
    assert EPOCH <= stopped_at < 2 * EPOCH
    once = ("in 2 processes", "epoch 1/3  loss", "stopped, with")  # A slow epoch also has "epoch 1/3  update" lines.
    assert [logs[0].read_text().count(words) for words in once] == [1, 1, 1]

    with started(train("--resume", run, "--processes", 2), logs[1]) as job:
        wait_for(checkpoint_exists(run, 2 * EPOCH))
        workers = children(job)
        os.kill(workers[-1], signal.SIGKILL)
        assert job.wait(25) == 1
    assert f"resumed after update {stopped_at}" in logs[1].read_text()
    assert "process 1 was ended by SIGKILL; go on from the last checkpoint" in logs[1].read_text()
    assert not any(map(is_running, workers))

    layout = "--processes 2 --pipeline-stages 2 --pipeline-schedule Interleaved --recomputation"
    with started(train("--resume", run, *layout.split()), logs[2]) as job:
        assert job.wait(400) == 0
    np.testing.assert_allclose(
        final_weights_and_metrics(run), final_weights_and_metrics(reference_run), rtol=0, atol=1e-9
    )
    ours, reference = (keras.models.load_model(folder / "model.keras").get_weights() for folder in (run, reference_run))
    np.testing.assert_allclose(*(np.concatenate(weights, None) for weights in (ours, reference)), atol=1e-6)


def test_workers_do_not_outlive_their_launcher(tmp_path):
    run = tmp_path / "run"
    with started(train(*FLAGS, "--epochs", 999, "--run-dir", run, "--processes", 2), tmp_path / "log") as job:
        wait_for(checkpoint_exists(run, EPOCH))
        workers = children(job)
        job.kill()
    try:
        wait_for(lambda: not any(map(is_running, workers)), 30)
    finally:
        for pid in filter(is_running, workers):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def hosts():
    """Two new network namespaces, joined by a veth pair."""
    names = [f"treadle-{os.getpid()}-{side}" for side in "ab"]

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True).returncode == 0

    try:
        if not (shutil.which("ip") and all(ip(f"netns add {name}") for name in names)):
            pytest.skip("network namespaces need root and iproute2")
        assert ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            for words in (f"addr add 10.77.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                assert ip(f"-n {name} {words}")
        yield names
    finally:
        for name in names if shutil.which("ip") else ():
            ip(f"netns delete {name}")


def test_two_hosts_resume_after_a_worker_is_killed(hosts, reference_run, tmp_path):
    def torchrun(number):
        job = f"--nnodes 2 --node-rank {number} --nproc-per-node 1 --max-restarts 2 --master-addr 10.77.0.1"
        launcher = ["ip", "netns", "exec", hosts[number], sys.executable, "-m", "torch.distributed.run", *job.split()]
        # Only the first host's run directory is used, so the hosts need no shared disk.
        command = [*launcher, *train(*FLAGS, "--run-dir", tmp_path / f"run{number}")[1:]]
        return started(command, tmp_path / f"{number}.log", GLOO_SOCKET_IFNAME="cable")

    with torchrun(0) as first, torchrun(1) as second:
        wait_for(checkpoint_exists(tmp_path / "run0", EPOCH))
        time.sleep(0.1)  # So that the kill almost surely comes during an update.
        os.kill(*children(second), signal.SIGKILL)
        assert (first.wait(150), second.wait(60)) == (0, 0)
    log = (tmp_path / "0.log").read_text()
    assert "lost contact with another process" in log
    assert f"resumed after update {EPOCH}" in log
    assert not (tmp_path / "run1").exists()
    np.testing.assert_allclose(
        final_weights_and_metrics(tmp_path / "run0"), final_weights_and_metrics(reference_run), rtol=0, atol=1e-9
    )
