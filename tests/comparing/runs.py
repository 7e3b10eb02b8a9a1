"""Runs whose rows carry their own logits, so that a test decides how good a model is."""

import numpy as np
import torch
import torchmetrics

import batchloom as bl


class Given(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", torch.as_tensor(table, dtype=torch.float32))

    def forward(self, index, labels):
        logits = self.table[index]
        return {"logits": logits, "loss": torch.nn.functional.cross_entropy(logits, labels)}


def labelled(number, seed=0):
    rng = np.random.default_rng(seed)
    sources = rng.choice(["news", "web", "wiki"], number, p=[0.6, 0.3, 0.1]).tolist()
    labels = rng.choice(3, number, p=[0.5, 0.3, 0.2]).tolist()
    return [
        {"index": row, "label": label, "source": source, "text": f"row {row} of {seed}"}
        for row, (label, source) in enumerate(zip(labels, sources, strict=True))
    ]


def logits_for(rows, skill, seed):
    """All models find the same rows hard."""
    labels = [row["label"] for row in rows]
    shared, own = (np.random.default_rng(own).normal(size=(len(rows), 3)) for own in (1000, seed))
    return (skill * np.eye(3)[labels] + shared + 0.5 * own).astype(np.float32)


def usual_metrics():
    return {
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
    }


def run(rows, logits, **options):
    return bl.evaluate(Given(logits), rows, **{"keep": ["source", "text"], "batch_size": 64, **options})
