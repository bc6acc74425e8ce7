import copy
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from tests.oracle import assert_match, micro_batches, small_cnn
from treadle import Plan, Trainer
from treadle.engine import checkpoint

SCHEDULERS = [
    lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda update: 1 / (1 + update)),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 4)], [4]
    ),
]


def build(scheduler=SCHEDULERS[0], optimizer=torch.optim.AdamW, seed=0, extra_layer=None):
    model = small_cnn().insert(3, nn.Dropout(0.3)).append(extra_layer or nn.Identity())
    optimizer = optimizer(model.parameters(), 0.01)
    plan = Plan(4, replicas=2, precision="64.64", seed=seed)
    return model, Trainer(model, F.cross_entropy, optimizer, plan, scheduler=scheduler(optimizer))


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_resumed_trainer_matches_an_uninterrupted_one_bit_for_bit(scheduler, tmp_path):
    batches = micro_batches([4] * 14)
    expected, whole = build(scheduler)
    whole.run(batches)
    _, first = build(scheduler)
    first.run(batches[:6])
    first.save(tmp_path / "saved", extra={"epoch": 1})

    model, second = build(scheduler, seed=9)
    assert second.load(tmp_path / "saved") == {"epoch": 1}
    second.run(batches[6:])
    assert second.updates == 7
    assert_match(model, expected, tolerance=0)


keys = st.text(max_size=3) | st.integers() | st.sampled_from(["$tensor", "$float"])
nests = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner) | st.lists(keys).map(Counter)
    ),
    max_leaves=10,
)


@given(nest=nests)
def test_any_pytree_round_trips_through_a_checkpoint_as_strict_json(nest, tmp_path):
    checkpoint.write(tmp_path, {"nest": nest})
    assert repr(checkpoint.read(tmp_path)) == repr({"nest": nest})
    json.loads((tmp_path / "checkpoint.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("failing_rename", [0, 1])
def test_a_failed_overwrite_leaves_the_old_checkpoint(failing_rename, tmp_path, monkeypatch):
    def rename(self, target):
        if next(renames) == failing_rename:
            raise OSError("no space left")
        return real(self, target)

    checkpoint.write(tmp_path, {"x": torch.tensor(1)})
    real, renames = Path.replace, iter(range(9))
    monkeypatch.setattr(Path, "replace", rename)
    with pytest.raises(OSError, match="no space"):
        checkpoint.write(tmp_path, {"x": torch.tensor(2)})
    assert checkpoint.read(tmp_path)["x"] == 1

    checkpoint.write(tmp_path, {"x": torch.tensor(3)})
    assert checkpoint.read(tmp_path)["x"] == 3
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def flip_a_bit(folder):
    (path,) = folder.glob("*.safetensors")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (flip_a_bit, {}, "do not match their checksum"),
        (lambda folder: (folder / "checkpoint.json").write_text("{"), {}, "is damaged"),
        (lambda folder: (folder / "checkpoint.json").unlink(), {}, "is not a checkpoint"),
        (lambda folder: (folder / "checkpoint.json").write_text('{"format_version": 3}'), {}, "format version 3"),
        (None, {"extra_layer": nn.Linear(3, 3)}, r"6\.weight is \(3, 3\) in the model, but missing"),
        (None, {"optimizer": torch.optim.SGD}, "optimizer is AdamW, but this trainer's is SGD"),
        (None, {"scheduler": lambda optimizer: None}, "scheduler is MultiStepLR, but this trainer's is None"),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_changes_nothing(damage, options, message, tmp_path):
    _, saver = build()
    saver.run(micro_batches([4] * 2))
    saver.save(tmp_path)
    if damage:
        damage(tmp_path)
    model, trainer = build(**options)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        trainer.load(tmp_path)
    assert trainer.updates == 0
    assert_match(model, before, tolerance=0)
