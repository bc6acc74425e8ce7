"""Compares each layout with a single process, which the other tests compare with independent oracles."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch

from tests.oracle import micro_batches, plain_loop, sgd, small_cnn
from tests.scale import scenarios
from tests.scale.on_torch import TEN_UPDATES, adam
from treadle.engine.core import pytree

SCENARIOS = scenarios.load()
pytestmark = pytest.mark.long


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A folder shared by all xdist workers, so that each job runs once."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "layouts"
    shared.mkdir(exist_ok=True)
    return shared


@functools.cache
def results(folder, count):
    """Run the scenarios on `count` processes, and return each process's results."""
    if count == 4:
        results(folder, 2)  # That job writes the checkpoints that this one loads.
    log = folder / f"{count}.log"
    with filelock.FileLock(folder / f"{count}.lock"):
        if not log.exists():
            launcher = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
            command = [*launcher, "--rdzv-endpoint=127.0.0.1:0", f"--nproc-per-node={count}", "-m", scenarios.__name__]
            environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            with log.open("w") as output:
                options = {"stdout": output, "stderr": output, "env": environment, "cwd": Path(__file__).parents[2]}
                subprocess.run(["timeout", "1200", *command, folder], **options)
    files = [scenarios.results_file(folder, count, rank) for rank in range(count)]
    assert all(map(Path.exists, files)), log.read_text()[-8000:]
    return [torch.load(file, weights_only=False) for file in files]


def assert_match(ours, expected):
    (leaves, structure), (expected_leaves, expected_structure) = map(pytree.tree_flatten, (ours, expected))
    assert structure == expected_structure
    for actual, value in zip(leaves, expected_leaves, strict=True):
        if value is None or isinstance(value, str):
            assert actual == value
        else:
            tolerance = 1e-5 if "32" in str(getattr(value, "dtype", "")) else 1e-9
            torch.testing.assert_close(actual, value, atol=tolerance, rtol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize(("name", "count"), [(name, n) for name, (counts, _) in SCENARIOS.items() for n in counts])
def test_every_process_gets_the_same_results_as_a_single_process(folder, name, count):
    actual = [per_rank[name] for per_rank in results(folder, count)]
    with filelock.FileLock(folder / "alone.lock"):
        expected = SCENARIOS[name][1](folder)
    for per_rank in actual:
        assert_match(per_rank, expected)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("variant", ["groups_of_2", "grouped", "interleaved", "sequential"])
def test_ten_updates_match_a_plain_loop(folder, variant, count):
    model, actual = small_cnn(), results(folder, count)[-1][f"ten_updates-{variant}"]
    group = 2 if variant == "groups_of_2" else 1
    losses = plain_loop(model, sgd(model), micro_batches(TEN_UPDATES), replicas=4, accumulation=4, norm_group=group)
    assert_match(actual["model"], model.state_dict())
    assert_match(actual["outfeed"]["loss"].flatten().tolist(), losses)


def test_a_checkpoint_of_two_processes_resumes_anywhere_to_the_uninterrupted_result(folder):
    model = small_cnn()
    plain_loop(model, adam(model), micro_batches(TEN_UPDATES), replicas=4, accumulation=4)
    resumed = [
        actual for count in (2, 4) for name, actual in results(folder, count)[0].items() if "second_half" in name
    ]
    resumed.append(SCENARIOS["second_half-replicas"][1](folder))
    assert len(resumed) == 9
    for actual in resumed:
        assert_match(actual, model.state_dict())
