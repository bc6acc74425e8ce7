"""Torch modules in pipelines. On one process, `trained` gives a plain loop's result instead of treadle's."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import split_models
from tests.oracle import assert_match, micro_batches, plain_loop, sgd
from tests.scale.scenarios import rank, scenario
from tests.split_models import Around, Fields, Record, noisy_model
from treadle import Plan, Trainer, UnsupportedError
from treadle.engine.distributed import world_group

BATCHES = micro_batches([4] * 8, shape=(5,))
SCRIPT = torch.jit.CompilationUnit("def f(x):\n    return x.sin() * 2\n")


def trainer_of(model, loss=F.cross_entropy, **plan):
    return Trainer(
        model, loss, sgd(model), Plan(4, **{"accumulation": 2, "precision": "64.64", "compile": "off"} | plan)
    )


def trained(model, batches=BATCHES, **plan):
    if world_group().size == 1:
        plain_loop(model, sgd(model), batches, accumulation=2)
    else:
        trainer_of(model, **plan).run(batches)
    return model.state_dict()


def layer_drop(model, x):
    for _ in range(3):
        x = model.inner(x).tanh() if random.random() < 0.5 else x
    return model.act(x * 2) * np.random.rand()


def reading_values(model, x):
    rows, first = x.detach().numpy().argmax(1), torch.tensor([x[0, 0].detach(), x[0, 1].detach()]).sum()
    scale = len(x.argmax(1).unique().tolist())
    return model.act(model.inner(x) * first) * scale + torch.from_numpy(rows)[:, None]


def packing_sequences(model, x):
    lengths = (x[:, 0] > 0).long().cpu() + 1
    packed = nn.utils.rnn.pack_padded_sequence(torch.stack([x, x.sin()]), lengths, enforce_sorted=False)
    return model.act(nn.utils.rnn.pad_packed_sequence(model.lstm(packed)[0])[0].sum(0))


def passing_through_objects(model, x):
    model.kept, box = model.inner(x), SimpleNamespace(parts=x.sin().chunk(2))
    return model.act(x * 2) + model.kept * torch.cat(box.parts)


def clamping_a_weight(model, x):
    model.inner.weight.data = model.inner.weight.data.clamp(-0.3, 0.3)
    return model.act(model.inner(x))


def hooking_a_received_tensor(model, x):
    y = model.act(x).sin()
    x.register_hook(lambda gradient: gradient * 3)
    return y


def logging_on_rank_zero(model, x):
    if rank() == 0:
        model.logged = f"{x.double().detach().mean():.3f}", repr(x)
    return model.act(model.inner(x * x.mean().item()))


def routing_to_experts(model, x):
    def route(x):
        chosen = (x[:, 0] > 0).nonzero()[:, 0]
        return x.index_add(0, chosen, model.inner(x[chosen]))

    return route(model.act(route(x)))


def calling_torchscript(model, x):
    return SCRIPT.f(model.act(SCRIPT.f(x)))


ONE_DEVICE_ONLY = {"changing_one_of_two_views", "changing_a_buffer_later", "reading_a_replaced_buffer"}
BODIES = [body for body in split_models.BODIES if body.__name__ not in ONE_DEVICE_ONLY]
BODIES += [
    layer_drop,
    logging_on_rank_zero,
    routing_to_experts,
    calling_torchscript,
    reading_values,
    packing_sequences,
    passing_through_objects,
    clamping_a_weight,
    hooking_a_received_tensor,
]


@scenario(**{body.__name__: ((2,), {"body": body}) for body in BODIES})
def any_forward(folder, body):
    results = []
    for plan in ({"splits": ["act"]}, {"splits": ["act", "head"], "device_mapping": [0, 0, 1], "recompute": True}):
        random.seed(rank())  # Rank 0's generators must be the ones that count.
        np.random.seed(rank())
        results.append(trained(Around(body), **plan))
    return results


@scenario(
    two=((2,), {"splits": ["1"], "schedule": "interleaved"}),
    four=((4,), {"splits": ["1", "2", "3"], "recompute": True}),
    back_to_device_0=((2,), {"splits": ["1", "2"], "device_mapping": [0, 1, 0]}),
    surveyed=((2,), {"stages": 2}),
)
def python_side_effects(folder, **plan):
    model = noisy_model()
    return trained(model, **plan), [layer.log for layer in model[:3]], random.random()


@scenario(2)
def a_value_changed_between_runs(folder):
    model, factor = Around(lambda model, x: model.act(x * factor[0]) / factor[0]), [1.0]
    optimizer, trainer = sgd(model), trainer_of(model, splits=["act"])
    for factor[0] in (2.0, 3.0):
        trainer.run(BATCHES) if world_group().size > 1 else plain_loop(model, optimizer, BATCHES, accumulation=2)
    return model.state_dict()


@scenario(record=((2,), {"kind": Record}), fields=((2,), {"kind": Fields}))
def output_types(folder, kind):
    model = Around(split_models.adding_in_place)
    model.register_forward_hook(lambda _, inputs, output: kind(logits=output))
    trainer = trainer_of(
        model, lambda output, y: F.cross_entropy(output.logits, y), splits=["act"], check_numerics=True
    )
    trainer.run(BATCHES)
    return model.state_dict(), trainer.predict(BATCHES[0][0]).logits


def padded_batches(labelled_tokens):
    generator, batches = torch.Generator().manual_seed(0), []
    for length in (6, 6, 4, 7, 7, 6):
        tokens = torch.randint(1, 20, (4, length), generator=generator)
        mask = torch.arange(length) < torch.randint(2, length + 1, (4, 1), generator=generator)
        mask |= len(batches) == 1  # Transformers takes another branch for a batch with no padding.
        labels = tokens.where(mask, -100) if labelled_tokens else tokens[:, 0] % 2
        batches.append({"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels})
    return batches


@scenario(
    gpt2=((2,), {"splits": ["transformer.h.1"]}),
    gpt2_recomputed=((2,), {"splits": ["transformer.h.1"], "recompute": True}),
    gpt2_checkpointed=((2,), {"splits": ["transformer.h.1"], "checkpointed": True}),
    distilbert=((2,), {"splits": ["distilbert.transformer.layer.1"]}),
)
def hugging_face(folder, checkpointed=False, **plan):
    """The models return their own loss, for dict batches of varying length. One process also runs them split."""
    import transformers

    def build():
        torch.manual_seed(0)
        if is_gpt2:
            config = transformers.GPT2Config(
                vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
            )
            config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
            model = transformers.GPT2LMHeadModel(config)
        else:
            config = transformers.DistilBertConfig(vocab_size=20, dim=8, hidden_dim=8, n_layers=2, n_heads=2)
            config.dropout = config.attention_dropout = config.seq_classif_dropout = 0
            model = transformers.DistilBertForSequenceClassification(config)
        if checkpointed:
            model.activation_checkpointing_enable()
        return model

    is_gpt2 = plan["splits"][0].startswith("transformer")
    model, batches = build(), padded_batches(is_gpt2)
    trainer = trainer_of(model, None, precision="32.32", **plan)
    trainer.run(batches)
    if world_group().size == 1:
        expected = build()
        optimizer = sgd(expected)
        for pair in zip(batches[::2], batches[1::2], strict=True):
            whole = {}
            for name in pair[0]:
                padding = -100 if name == "labels" else 0
                parts = [
                    F.pad(x[name], (0, 7 - x[name].shape[1]), value=padding) if x[name].ndim > 1 else x[name]
                    for x in pair
                ]
                whole[name] = torch.cat(parts)
            optimizer.zero_grad()
            expected(**whole).loss.backward()
            optimizer.step()
        assert_match(model, expected, 1e-5)
    logits = trainer.predict({"input_ids": batches[0]["input_ids"]}).logits
    return model.state_dict(), torch.tensor(trainer.evaluate(batches)["loss"]), logits


@scenario(2)
def dropout_in_a_checkpoint_at_the_start_of_a_stage(folder):
    def body(model, x):
        x = F.dropout(x, 0.3).sin()
        return checkpoint(lambda x: F.dropout(model.inner(x), 0.3).sin(), x, use_reentrant=False)

    model = Around(body)
    trainer_of(model, splits=["inner"], seed=0).run(BATCHES)
    return model.state_dict()


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@scenario(2)
def convolutions_with_views_and_reparametrisations_in_bfloat16(folder):
    torch.manual_seed(0)
    first, last = nn.utils.spectral_norm(nn.Conv2d(2, 3, 1)), nn.utils.parametrizations.weight_norm(nn.Linear(12, 3))
    model = nn.Sequential(first, nn.ReLU(inplace=True), nn.Conv2d(3, 3, 3), Viewing(), last)
    for split in ("3", "4"):
        trainer_of(model, splits=[split], precision="bf16.32", recompute=True).run(micro_batches([4] * 4))
    return model.state_dict()


def feeding_back_a_number(model, x):
    y = model.act(x * vars(model).get("scale", 1.0))
    model.scale = model.inner(y).std().item()
    return y


def feeding_back_a_tensor(model, x):
    y = model.act(x + vars(model).get("last", 0))
    model.last = model.inner(y).detach()
    return y


def clipping_a_gradient_in_both_stages(model, x):
    x = x.sin()
    y = model.act(x.cos())
    x.register_hook(lambda gradient: gradient.clamp(-0.001, 0.001))
    return y + x


REFUSED = {
    feeding_back_a_number: "the call of mul in the model differs between processes",
    feeding_back_a_tensor: r"the model reads a tensor of shape \(4, 5\) that another process has computed",
    clipping_a_gradient_in_both_stages: "in a trial pass, the gradient of stem.weight differs",
    split_models.changing_one_of_two_views: "receives two views of one tensor",
    split_models.changing_a_buffer_later: "share mean, which the forward pass changes",
    lambda model, x: x: "did not call act",
}


@scenario(2)
def what_processes_cannot_reproduce_is_refused_on_all_of_them(folder):
    for body, message in REFUSED.items() if world_group().size > 1 else ():
        model = Around(body)
        with pytest.raises(UnsupportedError, match=message):
            trained(model, splits=["act"])
        assert_match(model, Around(body), 0)
