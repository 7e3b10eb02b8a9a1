"""Comparing and exporting runs whose model looks its logits up, and how often equal models are called different."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import torchmetrics

import batchloom as bl
from benchmarks.harness import race, report

ROWS, EXPORTED_ROWS, TRIALS = 10**6, 50_000, 1000


class Lookup(torch.nn.Module):
    def __init__(self, labels, skill, rng):
        super().__init__()
        self.logits = torch.tensor(skill * np.eye(3)[labels] + rng.normal(size=(len(labels), 3)), dtype=torch.float32)

    def forward(self, index, labels):
        return {"logits": self.logits[index], "loss": torch.nn.functional.cross_entropy(self.logits[index], labels)}


def million_rows(folder):
    rng = np.random.default_rng(0)
    labels, texts = rng.integers(3, size=ROWS), [f"the text of row number {row}" for row in range(ROWS)]
    sources = rng.choice(["news", "web", "wiki"], ROWS)
    rows = pa.table({"index": np.arange(ROWS), "label": labels, "text": texts, "source": sources})
    metrics = {
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
    }
    for name, skill in (("a", 1.0), ("b", 1.02)):
        options = {"keep": ["text", "source"], "metrics": metrics, "batch_size": 256, "progress": False}
        bl.evaluate(Lookup(labels, skill, rng), rows, out=folder / name, **options)
    print(f"\nbatchloom compare on {ROWS:,} rows with loss, accuracy and macro F1, imports included")
    # A child of this process would start with its size as its peak, so a small process stands between them.
    measuring = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
    command = [sys.executable, "-c", measuring, sys.executable, "-m", "batchloom", "compare", "a", "b", "--json"]
    started = time.perf_counter()
    printed, kibibytes = subprocess.check_output(command, cwd=folder, text=True).splitlines()
    report("comparing: time", time.perf_counter() - started, " s", at_most=30)
    report("comparing: peak resident size", int(kibibytes) / 1024, " MiB", at_most=1024)
    found = json.loads(printed)["metrics"]
    assert found["loss"]["interval"][1] < 0 < min(found[name]["interval"][0] for name in metrics)


def exporting(folder):
    rng = np.random.default_rng(0)
    rows = [
        {"input_ids": [row % 99] * n, "text": f"row {row}"}
        for row, n in enumerate(rng.integers(4, 60, EXPORTED_ROWS).tolist())
    ]

    def evaluate(**options):
        def step(_, batch):
            return {"logits": torch.stack([batch["input_ids"][:, 0], batch["attention_mask"].sum(1)], 1) / 7}

        keep = ["logits", "input_ids", "text"]
        return bl.evaluate(None, rows, step=step, keep=keep, max_tokens=4096, progress=False, **options)

    stored = evaluate(out=folder / "kept")
    calls = {"evaluate": evaluate, "to_arrow": stored.to_arrow}
    calls |= {kind: lambda kind=kind: stored.export(folder / f"rows.{kind}") for kind in ("parquet", "jsonl", "csv")}
    seconds, found = race(f"Exporting {EXPORTED_ROWS:,} rows from a folder, beside evaluating them", calls, rounds=3)
    assert found["to_arrow"]["input_ids"].to_pylist() == [row["input_ids"] for row in rows]
    for name in list(calls)[1:]:
        most = 1.33 if name in ("to_arrow", "parquet") else 2  # Text must spell each number out.
        report(
            f"{name} over a trivial evaluation", seconds[name] / seconds["evaluate"], at_most=1.25 * most, target=most
        )


def false_alarms():
    rng, alarms = np.random.default_rng(0), 0
    labels = rng.integers(3, size=200)
    rows, options = pa.table({"index": np.arange(200), "label": labels}), {"check": False, "progress": False}
    for trial in range(TRIALS):
        runs = [bl.evaluate(Lookup(labels, 1.0, rng), rows, batch_size=200, **options) for _ in "ab"]
        low, high = bl.compare(*runs, seed=trial).metrics["loss"]["interval"]
        alarms += not low <= 0 <= high
    print(f"\n{TRIALS:,} pairs of equally good models on 200 rows")
    report("called different", 100 * alarms / TRIALS, "%", at_least=3.5, at_most=6.5)


def main():
    with tempfile.TemporaryDirectory() as folder:
        million_rows(Path(folder))
        exporting(Path(folder))
    false_alarms()
