"""Sharding, as far as one process can test it. `on_sharding.py` has the jobs of several processes."""

import shutil
from pathlib import Path

import pytest

from tests.oracle import assert_match, micro_batches, plain_loop, small_cnn
from tests.scale.on_torch import TEN_UPDATES, adam, trainer_of
from treadle import Plan
from treadle.cli.main import main
from treadle.engine.checkpoint import DamagedCheckpoint
from treadle.engine.layout import sharded_if_possible
from treadle.vision.run_files.directory import RunDirectory

STORED = Path(__file__).parents[1] / "stored" / "sharded-checkpoint"
"""What `sharded_first_half` wrote on two processes."""


def test_a_stored_sharded_checkpoint_resumes_on_one_process_to_the_plain_loops_result():
    batches, model, expected = micro_batches(TEN_UPDATES)[:96], small_cnn(), small_cnn()
    trainer = trainer_of(model, adam, shard="weights")
    assert trainer.load(STORED) == "half"
    trainer.run(batches[80:])
    plain_loop(expected, adam(expected), batches, replicas=4, accumulation=4)
    assert_match(model, expected)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-8] + bytes(8))])
def test_a_missing_or_changed_shard_is_refused(damage, tmp_path):
    damage(max(shutil.copytree(STORED, tmp_path / "copy").glob("shards-*/*")))
    with pytest.raises(DamagedCheckpoint, match="its shards do not match"):
        trainer_of(small_cnn(), adam).load(tmp_path / "copy")


def test_an_unsharded_checkpoint_replaces_a_sharded_one(tmp_path):
    trainer_of(small_cnn(), adam).save(shutil.copytree(STORED, tmp_path / "copy"))
    assert sorted(path.suffix for path in (tmp_path / "copy").iterdir()) == [".json", ".safetensors"]


def test_pruning_removes_shards_also_those_of_a_checkpoint_that_was_never_finished(tmp_path):
    run = RunDirectory(tmp_path)
    for updates in (1, 2, 3):
        shutil.copytree(STORED, run.checkpoint(updates))
    (run.checkpoint(2) / "checkpoint.json").unlink()
    run.prune(3, 1, None)
    assert [*run.checkpoint(3).parent.iterdir()] == [run.checkpoint(3)]


def test_an_unknown_kind_of_sharding_is_refused():
    with pytest.raises(ValueError, match="shard=True is not supported; use 'none', 'optimizer' or 'weights'"):
        Plan(1, shard=True)


def test_sharded_weights_are_refused_with_a_linear_probe(capsys):
    assert main(["train", "--model-name=toy_model", "--linear-probe", "true", "--shard=weights"]) == 2
    assert "shard=weights cannot fit a linear probe" in capsys.readouterr().err


@pytest.mark.parametrize(("processes", "expected"), [(1, "optimizer"), (3, "optimizer"), (6, "none")])
def test_graphcores_options_do_not_shard_copies_of_a_pipeline(processes, expected, caplog):
    assert sharded_if_possible(Plan(1, replicas=3), "optimizer", 2, processes).shard == expected
    assert ("has no effect" in caplog.text) == (expected == "none")
