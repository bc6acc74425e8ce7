"""Fine-tunes DistilGPT-2 on a text file with a passage on each line. The default is the text of `import this`.

    python examples/transformers/causal_lm.py [--text FILE] [--epochs N] [--out FOLDER]
    torchrun --nproc-per-node 2 examples/transformers/causal_lm.py

Micro-batches are padded to different lengths. Each update still averages over all of its tokens, as one batch would.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle

NAME = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--text", type=Path)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--precision", default="32.32")
parser.add_argument("--out", type=Path, default=Path("distilgpt2-tuned"))
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), args.dropout)
model = AutoModelForCausalLM.from_pretrained(NAME, use_cache=False, **dropout)
model.activation_checkpointing_enable()


def collate(passages):
    batch = tokenizer(passages, padding=True, truncation=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


text = args.text.read_text("utf-8") if args.text else subprocess.check_output([sys.executable, "-m", "this"], text=True)
passages = [line for line in text.splitlines() if line.strip()]
plan = treadle.Plan(micro_batch=2, accumulation=2, replicas=2, precision=args.precision)
batches = DataLoader(passages, plan.micro_batch, shuffle=True, collate_fn=collate, generator=torch.Generator())

# With no loss function, the trainer takes the model's own loss.
trainer = treadle.Trainer(model, None, torch.optim.AdamW(model.parameters(), 5e-5), plan, clip_norm=1.0)
trainer.fit(batches, epochs=args.epochs)

model.save_pretrained(args.out)  # Under torchrun, only the first process writes.
