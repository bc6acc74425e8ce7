"""Layouts, flat buffers and automatic stages, as far as one process can test them."""

import itertools
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.oracle import assert_match, micro_batches, plain_loop, sgd, small_cnn
from treadle import DimensionError, Plan, Trainer
from treadle.cli.main import main
from treadle.engine.distributed import collectives
from treadle.engine.distributed.buckets import FlatBuffer, TensorSpec
from treadle.engine.layout import choose_layout, layouts
from treadle.engine.pipelining.balance import LayerCost, balanced_splits


@pytest.mark.parametrize(
    ("plan", "stages", "expected"),
    [
        ({"replicas": 6, "norm_group": 2}, 1, {1: 1, 3: 1, 6: 1}),
        ({"replicas": 4}, 2, {1: 1, 2: 2, 4: 2, 8: 2}),
        ({"replicas": 4, "norm_group": 4}, 3, {1: 1, 2: 1, 3: 3, 4: 1}),
        ({"replicas": 2, "device_mapping": [0, 0, 0]}, 3, {1: 1, 2: 1}),
        ({"device_mapping": [0, 1, 0]}, 3, {1: 1, 2: 2}),
    ],
)
def test_layouts_gives_each_number_of_processes_that_fits_with_its_pipeline_size(plan, stages, expected):
    assert {count: layout.pipeline_size for count, layout in layouts(Plan(1, **plan), stages).items()} == expected


def test_the_layout_error_lists_the_numbers_of_processes_that_fit():
    with pytest.raises(
        DimensionError, match=r"5 processes .* replicas=4, norm_group=2, stages on 3 .* 1, 2, 3, 4 or 6"
    ):
        choose_layout(Plan(1, replicas=4, norm_group=2), 3, 5)


def test_more_processes_than_gpus_are_refused_before_rendezvous(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="3 processes but 2 GPUs"):
        collectives._init_process_group()


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 3), max_size=4),
            st.sampled_from([torch.bool, torch.bfloat16, torch.float64, torch.int32]),
            st.randoms(use_true_random=False),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_a_flat_buffer_keeps_values_dtypes_and_memory_order(specs):
    tensors = [
        (torch.randn(shape) * 9).to(dtype).permute(random.sample(range(len(shape)), len(shape)))
        for shape, dtype, random in specs
    ]
    tensors.append(torch.arange(6.0)[::2].expand(2, 3))
    buffer = FlatBuffer([TensorSpec.of(tensor) for tensor in tensors])
    views = buffer.views(buffer.pack(tensors))
    torch.testing.assert_close(views, tensors, atol=0, rtol=0)
    assert all(
        x.stride() == y.stride() for x, y in zip(views, tensors[:-1], strict=False) if 1 not in x.shape and x.numel()
    )


@given(st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=1, max_size=7), st.integers(1, 4))
def test_balanced_splits_minimise_the_cost_of_the_most_expensive_stage(costs, stages):
    layers = [LayerCost(str(n), 0, 0, flops, memory, sent * (n > 0)) for n, (flops, memory, sent) in enumerate(costs)]
    stages = min(stages, len(layers))
    flops, memory = (max(sum(cost[part] for cost in costs), 1) for part in (0, 1))

    def stage_cost(start, end):
        transfer = sum(layer.received_bytes for layer in (layers[start], *layers[end : end + 1]))
        return sum(x.flops / flops + x.activation_bytes / memory for x in layers[start:end]) + transfer / memory

    def max_cost(starts):
        return max(itertools.starmap(stage_cost, itertools.pairwise([0, *starts, len(layers)])))

    chosen = [int(name) for name in balanced_splits(layers, stages)]
    assert (len(chosen), chosen) == (stages - 1, sorted(set(chosen) - {0}))
    assert max_cost(chosen) == pytest.approx(
        min(map(max_cost, itertools.combinations(range(1, len(layers)), stages - 1)))
    )


def test_a_survey_matches_the_formulas_and_leaves_the_model_unchanged():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), nn.Tanh(), nn.Linear(8, 3, bias=False))
    layers = Trainer(model, nn.CrossEntropyLoss(), sgd(model), Plan(5)).survey(*micro_batches([5], (4,)))
    assert [(x.name, x.parameters, x.flops, x.received_bytes) for x in layers] == [
        ("0.0", 40, 2 * 5 * 4 * 8, 0),
        ("0.1", 16, 0, 5 * 8 * 4),
        ("1", 0, 0, 5 * 8 * 4),
        ("2", 24, 2 * 5 * 8 * 3, 5 * 8 * 4),
    ]
    assert [layers[0].activation_bytes, layers[2].activation_bytes] == [5 * 4 * 4, 5 * 8 * 4]
    assert model[0][1].num_batches_tracked == 0


def test_automatic_stages_train_as_the_whole_model_does():
    model, expected, batches = small_cnn(), small_cnn(), micro_batches([3] * 4)
    Trainer(model, nn.CrossEntropyLoss(), sgd(model), Plan(3, stages=3, recompute=True, precision="64.64")).run(batches)
    plain_loop(expected, sgd(expected), batches)
    assert_match(model, expected)
    with pytest.raises(DimensionError, match=r"5 layers .* too few for 6 stages"):
        Trainer(model, nn.CrossEntropyLoss(), sgd(model), Plan(3, stages=6, precision="64.64")).run(batches)
    with pytest.raises(DimensionError, match="stages=3, but splits makes 2"):
        Plan(3, stages=3, splits=["1"])


def test_slow_parts_of_torch_are_imported_only_when_they_are_needed():
    script = """
import sys, torch, treadle, treadle.engine.pipelining
assert not {"torch.distributed.pipelining", "torch.utils.flop_counter"} & set(sys.modules)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
optimizer, plan = torch.optim.SGD(model.parameters()), treadle.Plan(1, stages=2, compile="off")
treadle.Trainer(model, torch.nn.MSELoss(), optimizer, plan).run([(torch.ones(1, 2), torch.ones(1, 2))])
assert "torch.distributed.pipelining" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_summary_shows_the_layers_and_proposes_stages(capsys):
    flags = "--dataset cifar10 --model-name cifar_resnet20 --batch-size 2 --pipeline-stages 3 --num-replicas 2"
    assert main(["summary", *flags.split()]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = {line.rsplit(maxsplit=4)[0]: line.replace(",", "").split()[-4:] for line in lines[4:-3] if line}
    # ResNet-20 is known to take 40.6 million multiply-adds for an image.
    assert (int(rows["total"][0]), float(rows["total"][1])) == (269_722, pytest.approx(2 * 2 * 40.6, rel=0.01))
    assert sum(int(rows[f"stage {stage}"][0]) for stage in range(3)) == 269_722
    assert set(lines[-2].split()[1:]) < rows.keys()
    assert "1, 2, 3 or 6 processes" in lines[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--processes 3 --num-replicas 4", "3 processes do not fit a plan with replicas=4; use 1, 2 or 4"),
        ("--processes 3 --batch-size 8", "use 1, 2, 4 or 8"),
        ("--processes 3 --pipeline-splits conv1_bn,avg_pool --device-mapping 0 1 1", "stages on 2 devices; use 1 or 2"),
        ("--recomputation", "need pipeline-splits or pipeline-stages"),
        ("--pipeline-splits conv1_nb", "did you mean conv1_bn"),
    ],
)
def test_the_command_line_refuses_a_bad_layout_before_it_writes(flags, message, tmp_path, capsys):
    assert main(["train", "--run-dir", str(tmp_path / "run"), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
