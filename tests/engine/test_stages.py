"""Torch modules split into pipeline stages at their submodules."""

import contextlib
import ctypes
import random
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.oracle import assert_match, micro_batches, plain_loop, sgd
from tests.split_models import BODIES, Around, Fields, Noisy, Record, noisy_model, without_gradients
from treadle import DimensionError, Plan, Trainer

ORDER = ["blocks.0", "blocks.0.1", "blocks.1", "head"]
BATCHES = micro_batches([4] * 8, shape=(5,))


class Skipping(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.stem = nn.Linear(5, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ELU(inplace=True), nn.BatchNorm1d(5), nn.Dropout(dropout), nn.Linear(5, 5)) for _ in "ab"
        )
        self.head = nn.Linear(5, 3)
        self.double()

    def forward(self, inputs):
        x = self.stem(inputs)
        for block in self.blocks:
            x = block(x)
        return self.head(x + inputs)


def trained(model, batches=BATCHES, device=None, **plan):
    plan = Plan(4, **{"replicas": 2, "accumulation": 2, "precision": "64.64", "compile": "off"} | plan)
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan, device=device)
    trainer.run(batches)
    assert trainer.compiled == (plan.compile == "on")
    return model


@settings(max_examples=12)
@given(st.sets(st.sampled_from(ORDER), min_size=1), st.booleans())
def test_a_split_module_matches_a_plain_loop(splits, recompute):
    expected = Skipping()
    plain_loop(expected, sgd(expected), BATCHES, replicas=2, accumulation=2)
    assert_match(trained(Skipping(), splits=sorted(splits, key=ORDER.index), recompute=recompute), expected)


@pytest.mark.parametrize("compile", ["off", "on"])
def test_recomputation_repeats_the_dropout_masks(compile):
    model = trained(Skipping(0.4), splits=["blocks.1", "head"], recompute=True, compile=compile)
    assert_match(model, trained(Skipping(0.4)))


@pytest.mark.parametrize(("recompute", "alive"), [(False, True), (True, False)])
def test_recomputation_frees_a_stages_activations(recompute, alive):
    model, made, found = Skipping(), [], set()
    model.blocks[0][1].register_forward_hook(lambda _, inputs, output: made.append(weakref.ref(output)))
    model.head.register_forward_hook(lambda *_: found.add(made[-1]() is not None))
    trained(model, splits=["head"], recompute=recompute)
    assert found == {alive}


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        ({"splits": ["head", "blocks.1"]}, ValueError, "'blocks.1' is not after 'head'"),
        ({"splits": ["haed"]}, ValueError, "not a submodule; did you mean head"),
        ({"splits": "head"}, ValueError, "use a list of names"),
        ({"splits": ["head"], "device_mapping": [0]}, DimensionError, "1 entries for 2 stages"),
        ({"recompute": True}, ValueError, "needs splits"),
    ],
)
def test_an_invalid_pipeline_raises_an_error_that_names_the_cause(plan, error, message):
    with pytest.raises(error, match=message):
        trained(Skipping(), **plan)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("body", BODIES)
def test_any_forward_can_be_split(body, recompute, warned):
    model, expected = Around(body), Around(body)
    plain_loop(expected, sgd(expected), BATCHES[:4])
    trained(model, BATCHES[:4], replicas=1, accumulation=1, splits=["act", "head"], recompute=recompute, device="cpu")
    assert_match(model, expected)
    assert (model.unsaved.moved, model.unsaved.replaced) == (expected.unsaved.moved, expected.unsaved.replaced)
    assert warned() == []


def test_splitting_preserves_a_block_that_disables_autocast():
    def body(model, x):
        with torch.autocast(device, enabled=False):
            return model.act(model.inner(x.float()))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = trained(Around(body).float(), precision="bf16.32", splits=["act", "head"], recompute=True)
    assert_match(model, trained(Around(body).float(), precision="bf16.32"), 0)


@pytest.mark.parametrize("layout", [{"splits": ["1", "3"]}, {"stages": 3}], ids=["named", "surveyed"])
def test_python_side_effects_and_host_draws_happen_once(layout):
    expected = noisy_model()
    plain_loop(expected, sgd(expected), BATCHES, replicas=2, accumulation=2)
    model = trained(noisy_model(), recompute=True, **layout)
    assert_match(model, expected)
    assert (model[0].log, Noisy.instances_called) == (expected[0].log, 3 * len(BATCHES))


def test_a_survey_leaves_the_data_sources_random_numbers_alone():
    def batches():
        for batch in BATCHES:
            time.sleep(0.002)  # So that the prefetch thread is at work when the survey is due.
            drawn.append(random.random())
            yield batch

    drawn, generator = [], random.Random(0)
    random.seed(0)
    trained(Skipping(), batches(), stages=2)
    assert drawn == [generator.random() for _ in BATCHES]


def test_a_survey_undoes_changes_to_weights_and_to_other_tensors():
    def body(model, x):
        model.inner.weight.data.mul_(2)
        model.inner.bias.data = model.inner.bias.data + 1
        seen.append(x)
        return model.unsaved(x)

    model, seen = Around(body), []
    Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64")).survey(BATCHES[0])
    assert_match(model, Around(body), 0)
    assert (seen, model.unsaved.moved, model.unsaved.replaced) == ([], 0, 0)


def test_a_with_block_and_a_changed_attribute_act_on_a_split_model():
    @contextlib.contextmanager
    def scaled(model):
        model.factor *= 3
        yield
        model.factor /= 3

    def body(model, x):
        with scaled(model):
            return model.act(x * model.factor) * model.factor

    model, expected = Around(body), Around(body)
    plan, optimizer = Plan(4, precision="64.64", splits=["act"], recompute=True), sgd(expected)
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan)
    for factor in (0.25, 0.5):
        model.factor = expected.factor = factor
        trainer.run(BATCHES[:2])
        plain_loop(expected, optimizer, BATCHES[:2])
    assert_match(model, expected)


def test_a_backward_hook_around_a_split_runs():
    model, expected = Skipping(), Skipping()
    for each in (model, expected):
        each.blocks[0][0].inplace = each.blocks[1][0].inplace = False
        each.blocks[0].register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 2,))
    plain_loop(expected, sgd(expected), BATCHES, replicas=2, accumulation=2)
    assert_match(trained(model, splits=["blocks.0.1", "head"], recompute=True), expected)


def test_a_split_inside_a_transformer_encoder():
    def build():
        torch.manual_seed(0)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(5, 1, 8, 0), 2, enable_nested_tensor=False)
        return nn.Sequential(encoder, nn.Linear(5, 3)).double()

    expected = build()
    plain_loop(expected, sgd(expected), BATCHES, replicas=2, accumulation=2)
    assert_match(trained(build(), splits=["0.layers.1"], recompute=True), expected)


@pytest.mark.parametrize("kind", [Record, Fields])
def test_a_split_keeps_the_type_of_the_output(kind):
    model = Skipping()
    model.register_forward_hook(lambda _, inputs, output: kind(logits=output))
    plan = Plan(4, precision="64.64", splits=["head"], recompute=True)
    trainer = Trainer(model, lambda output, target: F.cross_entropy(output.logits, target), sgd(model), plan)
    trainer.run(BATCHES)
    output = trainer.predict(BATCHES[0][0])
    assert type(output) is kind
    torch.testing.assert_close(output.logits.cpu(), model.cpu().eval()(BATCHES[0][0]).logits)


def test_a_split_that_is_not_called_is_reported(warned):
    trained(Around(without_gradients), splits=["pool"])
    assert ["'pool', which the model did not call" in message for message in warned()] == [True]


def test_an_in_place_change_that_a_plain_loop_refuses_is_refused_under_recomputation():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trained(Around(lambda model, x: model.same(x.tanh().mul_(2))), splits=["head"], recompute=True)


def test_a_stage_whose_memory_is_written_unseen_keeps_its_activations(warned):
    def body(model, x):
        mask = torch.ones_like(x) * 2
        ctypes.memset(mask.data_ptr(), 0, 16)  # As a native kernel would.
        return (x * mask).sin()

    expected = Around(body)
    plain_loop(expected, sgd(expected), BATCHES, replicas=2, accumulation=2)
    assert_match(trained(Around(body), splits=["head"], recompute=True, device="cpu"), expected)
    assert ["stage 0 keeps its activations" in message for message in warned()] == [True]


def test_a_change_in_the_backward_pass_to_what_a_stage_reads_is_refused():
    def body(model, x):
        y = model.act((x + model.mean).sin() * 2)
        y.register_hook(lambda gradient: (model.mean.add_(1), gradient)[1])
        return y

    model = Around(body)
    with pytest.raises(ValueError, match="the backward pass has changed a tensor of shape"):
        trained(model, splits=["act"], recompute=True)
    assert_match(model, Around(body), 0)


class FusedDropout(TorchDispatchMode):
    """Stands in for a GPU, whose attention kernels draw dropout masks from a generator that `KeyedRNG` cannot reach."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "flash_attention_for_cpu" not in func.__name__:
            return func(*args, **kwargs or {})
        if "backward" in func.__name__:
            return func(*args[:6], 0.0, False)
        output, logsumexp = func(*args[:3])
        return output * (torch.rand(output.shape, generator=self.generator) > args[3]), logsumexp


def test_recomputation_keeps_the_mask_of_a_kernel_that_draws_for_itself(warned):
    def body(model, x):
        x = model.inner(x)[None, None]
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, 0.5)[0][0, 0].sin()

    expected = Around(body)
    with FusedDropout():
        plain_loop(expected, sgd(expected), BATCHES, replicas=2, accumulation=2)
    with FusedDropout():
        assert_match(trained(Around(body), splits=["head"], recompute=True, device="cpu"), expected)
    assert warned() == []


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["attention", "cudnn_rnn"])
def test_recomputation_keeps_the_masks_of_fused_attention_and_cudnn(kind, warned):
    def body(model, x):
        if kind == "cudnn_rnn":
            return model.lstm(x[None])[0][0].sin()
        x = F.pad(model.inner(x), (0, 3))[None, None]
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)[0, 0, :, :5].sin()

    def run(**plan):
        model = Around(body)  # Seeds the GPU's generator.
        model.lstm = nn.LSTM(5, 5, 2, dropout=0.5)
        return trained(model.float(), precision="32.32", **plan)

    assert_match(run(splits=["head"], recompute=True), run(), 1e-5)
    assert warned() == []
