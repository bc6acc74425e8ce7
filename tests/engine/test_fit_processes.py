"""`Trainer.fit` in real processes: killed and resumed, and under torchrun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import fit_data as data
from tests.engine import fit_script

pytestmark = pytest.mark.long


def run(folder, stop, *cases, launcher=()):
    command = [sys.executable, *launcher, "-m", fit_script.__name__, folder, str(int(stop)), *cases]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": environment, "cwd": Path(__file__).parents[2], "start_new_session": True, "timeout": 400}
    return subprocess.run(command, capture_output=True, text=True, **options)  # Waits for any worker that is left.


def results(folder, rank=0):
    return torch.load(folder / f"results-{rank}.pt")


@pytest.mark.parametrize(
    ("stop", "status", "saved"), [(signal.SIGTERM, 143, 5), (signal.SIGINT, -2, 5), (signal.SIGKILL, -9, 4)]
)
def test_a_signal_to_the_process_group_loses_nothing(stop, status, saved, tmp_path):
    stopped = run(tmp_path, stop, "workers")
    assert stopped.returncode == status, stopped.stderr
    (loaded := data.trainer(data.model())).load(tmp_path / "workers/last")
    assert loaded.updates == saved
    resumed = fit_script.fit(tmp_path / "workers", "workers", seed=7)
    torch.testing.assert_close(resumed, fit_script.fit(tmp_path / "whole", "workers"), rtol=0, atol=0)


def test_two_processes_agree_match_the_plain_loop_and_resume(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    job = run(tmp_path, 0, *fit_script.CASES, launcher=[*launcher, "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2"])
    assert job.returncode == 0, job.stderr[-8000:]
    first = results(tmp_path)
    torch.testing.assert_close(results(tmp_path, 1), first, rtol=0, atol=0)
    for case, (source, plan) in fit_script.CASES.items():
        torch.testing.assert_close(first[f"{case}-parts"], first[case], rtol=0, atol=0)
        assert len((tmp_path / f"{case}-parts/metrics.csv").read_text().splitlines()) == 1 + fit_script.EPOCHS
        if case not in ("workers", "augmented"):  # There each process augments its own share, with its own draws.
            data.seed_all(0)
            net, batching = data.model(), {name: count for name, count in plan.items() if name != "splits"}
            losses = [
                loss for loss, _ in data.plain_epochs(net, data.adam(net), source(), fit_script.EPOCHS, **batching)
            ]
            torch.testing.assert_close(first[case][0], net.state_dict(), rtol=0, atol=1e-9)
            assert [record["loss"] for record in first[case][1]] == pytest.approx(losses)
            alone = fit_script.fit(tmp_path / f"{case}-stopped", case, seed=7)[0]  # Resumed on one process.
            torch.testing.assert_close(alone, net.state_dict(), rtol=0, atol=1e-9)
