"""Fine-tunes DistilBERT on a CSV file with the columns `text` and `label`. The default is a few made-up reviews.

    python examples/transformers/classifier.py [--csv FILE] [--epochs N] [--out FOLDER]
    torchrun --nproc-per-node 2 examples/transformers/classifier.py

Rare classes get more weight in the loss. Each update still divides by the weight of its whole batch.
"""

import argparse
import csv
import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import treadle

NAME = "distilbert/distilbert-base-uncased"
SUBJECTS = ["The soup", "Our room on the top floor", "The film", "The second half of the concert", "Service"]
VERDICTS = {"was a delight.": "good", "could not have been better.": "good", "was dull.": "bad"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--csv", type=Path)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--precision", default="32.32")
parser.add_argument("--out", type=Path, default=Path("distilbert-tuned"))
args = parser.parse_args()

if args.csv:
    with args.csv.open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
else:
    rows = [(f"{subject} {verdict}", VERDICTS[verdict]) for subject, verdict in itertools.product(SUBJECTS, VERDICTS)]
classes = sorted({label for _, label in rows})
training, validation = [row for index, row in enumerate(rows) if index % 5], rows[::5]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
dropout = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), args.dropout)
model = AutoModelForSequenceClassification.from_pretrained(NAME, id2label=dict(enumerate(classes)), **dropout)
model.activation_checkpointing_enable()
counts = torch.tensor([sum(label == name for _, label in rows) for name in classes])


def collate(rows):
    texts, labels = zip(*rows, strict=True)
    batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor([classes.index(label) for label in labels])}


def loss(output, batch):
    return F.cross_entropy(output.logits, batch["labels"], counts.to(output.logits).reciprocal())


def accuracy(output, batch):
    return output.logits.argmax(1) == batch["labels"]


plan = treadle.Plan(micro_batch=2, accumulation=2, replicas=2, precision=args.precision)
batches = DataLoader(training, plan.micro_batch, shuffle=True, collate_fn=collate, generator=torch.Generator())
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
trainer = treadle.Trainer(model, loss, optimizer, plan, clip_norm=1.0, metrics={"accuracy": accuracy})
trainer.fit(batches, epochs=args.epochs, validation=DataLoader(validation, 16, collate_fn=collate))

model.save_pretrained(args.out)  # Under torchrun, only the first process writes.
