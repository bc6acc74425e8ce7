"""Torch modules split into pipeline stages at their submodules."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.oracle import assert_match, micro_batches, plain_loop, sgd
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


def trained(model, **plan):
    plan = Plan(4, **{"replicas": 2, "accumulation": 2, "precision": "64.64", "compile": "off"} | plan)
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan)
    trainer.run(BATCHES)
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


def test_splitting_a_forward_that_cannot_be_traced_raises():
    class Branching(Skipping):
        def forward(self, inputs):
            return super().forward(inputs if inputs.sum() > 0 else -inputs)

    with pytest.raises(ValueError, match="cannot be split at head"):
        trained(Branching(), splits=["head"])


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


class ScaleGradients(torch.autograd.Function):
    @staticmethod
    def forward(x, y, factor=3.0):
        return x + y, x - y

    @staticmethod
    def setup_context(context, inputs, output):
        context.factor = float(inputs[2])

    @staticmethod
    def backward(context, first, second):
        return context.factor * first, second, None


class Halve(Reverse):
    @classmethod
    def apply(cls, x):
        return super().apply(x / 2)

    @staticmethod
    def backward(context, gradient):
        return gradient / 4


class Counting(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("moved", torch.zeros(()), persistent)
        self.register_buffer("replaced", torch.zeros(()), persistent)

    def forward(self, x):
        self.moved += 1
        self.replaced = self.replaced + 1
        return (x * (self.moved + self.replaced) / 8).tanh()


class Around(nn.Module):
    """Runs `body` between two layers. Splits at `act` and `head` make it part of two recomputed stages."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(1)
        self.stem, self.inner, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)
        self.same, self.act = nn.Identity(), nn.ELU(inplace=True)
        self.pool = nn.AdaptiveMaxPool1d(5, return_indices=True)
        self.saved, self.unsaved = Counting(True), Counting(False)
        self.register_buffer("mean", torch.zeros(5))
        self.body = body
        self.double()

    def forward(self, x):
        return self.head(self.body(self, self.stem(x)))


def without_gradients(model, x):
    with torch.no_grad():
        fixed = model.inner(x)
    return model.act(x + fixed)


def in_inference_mode(model, x):
    with torch.inference_mode():
        fixed = model.inner(x)
    return model.act(x + fixed)


def adding_in_place(model, x):
    alias = x
    x += model.act(model.inner(x.tanh()))
    x[:, 0] = 0
    return x * alias


def filling_a_new_tensor(model, x):
    total = torch.zeros(4, 5, dtype=torch.float64)
    total += x
    return model.act(total * 2)


def changing_an_alias(model, x):
    alias = model.same(x)
    return model.act(x) * alias


def changing_a_buffer_later(model, x):
    mean = model.mean
    x = model.act(x - mean)
    mean.lerp_(x.detach().mean(0), 0.5)
    return x


def reading_a_replaced_buffer(model, x):
    return model.act(model.saved(x + model.saved.replaced) * 2) * model.saved.replaced


def reading_the_parameters(model, x):
    return model.act(x) * sum(weight.square().mean() for weight in model.inner.parameters())


def with_a_custom_backward(model, x, reverse=Reverse.apply):
    return model.act(reverse(x) * 2)


def with_a_custom_backward_and_a_context(model, x):
    first, second = ScaleGradients.apply(x, x.sin(), 2.0)
    return model.act(first * ScaleGradients.apply(second, x)[0])


def with_an_inherited_forward(model, x):
    with torch.no_grad():
        fixed = Halve.apply(x)
    return model.act(Halve.apply(x) * fixed + Reverse.forward(None, x))


def with_a_custom_backward_of_a_parameter(model, x):
    return model.act(x) * Reverse.apply(next(model.inner.parameters())).mean()


def asking_for_types(model, x):
    right = isinstance(x, torch.Tensor) and torch.is_tensor(x) and not isinstance(x, tuple) and not hasattr(x, "logits")
    return model.act(x * 2 if right else x)


def counting_in_buffers(model, x):
    return model.unsaved(model.act(model.saved(model.unsaved(x)) * 2))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        without_gradients,
        in_inference_mode,
        adding_in_place,
        filling_a_new_tensor,
        changing_an_alias,
        changing_a_buffer_later,
        reading_a_replaced_buffer,
        reading_the_parameters,
        with_a_custom_backward,
        with_a_custom_backward_and_a_context,
        with_an_inherited_forward,
        with_a_custom_backward_of_a_parameter,
        asking_for_types,
        counting_in_buffers,
    ],
)
def test_splitting_preserves_grad_modes_in_place_changes_and_custom_backwards(body, recompute):
    model, expected = Around(body), Around(body)
    plain_loop(expected, sgd(expected), BATCHES)
    trained(model, replicas=1, accumulation=1, splits=["act", "head"], recompute=recompute)
    assert_match(model, expected)
    assert model.unsaved.moved == model.unsaved.replaced == expected.unsaved.moved


def test_splitting_preserves_a_block_that_disables_autocast():
    def body(model, x):
        with torch.autocast(device, enabled=False):
            return model.act(model.inner(x.float()))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = trained(Around(body).float(), precision="bf16.32", splits=["act", "head"], recompute=True)
    assert_match(model, trained(Around(body).float(), precision="bf16.32"), 0)


def assigning_a_buffer(model, x):
    model.mean += 1
    return model.act(x)


def assigning_data(model, x):
    x.data = x.data.sign()
    return model.act(x)


def asking_about_a_tuple(model, x):
    x = model.pool(x)
    return model.act(x[0] if isinstance(x, tuple) else x)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (assigning_a_buffer, "assigns to the buffer mean"),
        (assigning_data, r"assigns to a tensor's \.data"),
        (asking_about_a_tuple, "isinstance on a tuple"),
    ],
)
def test_a_forward_whose_behaviour_tracing_would_change_is_refused(body, reason):
    model = Around(body)
    with pytest.raises(ValueError, match=f"cannot be split at act: .*{reason}"):
        trained(model, splits=["act"])
    assert_match(model, Around(body), 0)


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_around_a_split_is_refused_even_if_added_later(register):
    model = Skipping()
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64", splits=["blocks.0.1"]))
    trainer.run(BATCHES[:1])
    getattr(model.blocks[0], register)(lambda *_: None)
    with pytest.raises(ValueError, match=r"backward hook.*split before or after blocks\.0,"):
        trainer.run(BATCHES[:1])


def test_a_split_inside_a_torch_module_is_refused_with_advice():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(5, 1, 8), 2, enable_nested_tensor=False)
    with pytest.raises(ValueError, match=r"the TransformerEncoder .*split before or after 1,"):
        trained(nn.Sequential(nn.Linear(5, 5), encoder), splits=["1.layers.1"])


def test_an_in_place_change_to_one_of_two_views_works_when_split_and_is_refused_when_recomputed():
    def body(model, x):
        view = x[:, :1]
        return model.act(x) * view

    assert_match(trained(Around(body), splits=["act", "head"]), trained(Around(body)))
    with pytest.raises(ValueError, match="stage 1 cannot be recomputed: it receives two views"):
        trained(Around(body), splits=["act", "head"], recompute=True)
