"""The examples that fine-tune Hugging Face models, against a plain loop on whole batches. They download the models."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.data import DataLoader

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[1] / "examples" / "transformers"
WORDS = ["Rain", "fell", "on", "the", "old", "roof", "all", "night", "and", "nobody", "slept", "well", "at", "all"]
ROWS = [(" ".join(WORDS[n % 3 : n % 3 + 2 + n * 5 % 11]), "ab"[n % 4 == 1]) for n in range(14)]


def plain_loop(model, rows, loss_of):
    optimizer = torch.optim.AdamW(model.double().train().parameters(), 5e-5)
    for batch in DataLoader(rows, 8, shuffle=True, collate_fn=list, generator=torch.Generator()):
        optimizer.zero_grad()
        loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


def causal_lm(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)

    def loss_of(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return model(**batch, labels=batch["input_ids"].where(batch["attention_mask"].bool(), -100)).loss

    (folder / "text").write_text("\n".join(text for text, _ in ROWS))
    return ["--text", folder / "text"], plain_loop(model, [text for text, _ in ROWS], loss_of)


def classifier(folder):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased"
    torch.manual_seed(0)
    tokenizer, off = AutoTokenizer.from_pretrained(name), {"attention_dropout": 0, "seq_classif_dropout": 0}
    model = AutoModelForSequenceClassification.from_pretrained(name, dropout=0, **off)
    weights = 1 / torch.tensor([10, 4], dtype=torch.float64)

    def loss_of(rows):
        logits = model(**tokenizer([text for text, _ in rows], padding=True, return_tensors="pt")).logits
        return F.cross_entropy(logits, torch.tensor([int(label == "b") for _, label in rows]), weights)

    (folder / "csv").write_text("\n".join(map(",".join, [("text", "label"), *ROWS])))
    return ["--csv", folder / "csv"], plain_loop(model, [row for n, row in enumerate(ROWS) if n % 5], loss_of)


# GPT-2 computes its loss in float32 whatever the model's type. An update moves a weight by about 5e-5.
@pytest.mark.parametrize(("example", "tolerance"), [(causal_lm, 1e-7), (classifier, 1e-9)])
def test_the_example_matches_a_plain_loop_on_one_process_and_two(example, tolerance, tmp_path):
    data, expected = example(tmp_path)
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    for start in ([], [*launcher, "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2"]):
        out = tmp_path / f"out{len(start)}"
        options = [*data, "--epochs=1", "--dropout=0", "--precision=64.64", "--out", out]
        command = [sys.executable, *start, EXAMPLES / f"{example.__name__}.py", *options]
        subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=900)
        saved = load_file(weights := out / "model.safetensors")
        assert len(saved) >= len(expected) - 1  # A tied weight is saved once.
        torch.testing.assert_close(saved, {name: expected[name] for name in saved}, atol=tolerance, rtol=0)
        weights.unlink()
