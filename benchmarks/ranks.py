"""Two one-thread ranks beside one, `gather` beside accelerate, and what planning and a status cost."""

import os
import subprocess
import sys

import accelerate
import numpy as np
import torch
import torch.distributed as dist
import transformers

import batchloom as bl
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.loading.plan import Budget, Plan
from batchloom.loading.sizes import RowSizer
from batchloom.loading.sources import IndexedRows
from benchmarks import harness
from benchmarks.harness import race, report
from benchmarks.predict import MODEL, sst2


def evaluating():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model, (texts, labels) = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL), sst2()
    rows = [{**tokenizer(text), "label": label} for text, label in zip(texts, labels["label"], strict=True)]

    def run(together):
        if together or dist.get_rank() == 0:
            loss = bl.evaluate(model, rows, bl.Collator(tokenizer), distributed=together, progress=False).metrics[
                "loss"
            ]
            assert abs(loss - 0.3902) < 5e-5
        dist.barrier()

    seconds, _ = race("Evaluating SST-2", {"one rank": lambda: run(False), "two ranks": lambda: run(True)}, rounds=3)
    report("two ranks beside one", seconds["one rank"] / seconds["two ranks"], at_least=1.3)


def gathering():
    accelerator, widths = accelerate.Accelerator(cpu=True), np.random.default_rng(dist.get_rank()).integers(20, 80, 50)
    tree = {f"leaf {number}": torch.ones(8, width) for number, width in enumerate(widths)}
    seconds, found = race(
        "Gathering 50 ragged leaves",
        {
            "accelerate": lambda: accelerator.gather(accelerator.pad_across_processes(tree, dim=1)),
            "batchloom": lambda: bl.gather(tree),
        },
        rounds=15,
        calls=5,
    )
    assert all(
        found["accelerate"][name].sum() == sum(map(torch.sum, rows)) for name, rows in found["batchloom"].items()
    )
    report("gathering", seconds["accelerate"] / seconds["batchloom"], at_least=3)


def overheads():
    race("The ranks agreeing", {"one status": Lockstep(Ranks()).settle}, rounds=5, calls=200)
    sizes = np.stack([np.ones(4096000, np.int64), np.random.default_rng(0).integers(8, 512, 4096000)], axis=1)
    plan = Plan(IndexedRows([]), RowSizer(bl.Collator(), None), Budget(16384, None), sort=True, order="probe")
    race("Planning the window of 1,000 ranks", {"4,096,000 rows": lambda: plan.group(sizes)}, rounds=3)


def main():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    if subprocess.run(
        [sys.executable, *launcher, "-m", __name__], env={**os.environ, "OMP_NUM_THREADS": "1"}
    ).returncode:
        harness.missed.append("ranks")


if __name__ == "__main__":
    harness.silence()
    dist.init_process_group("gloo")
    if dist.get_rank():
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    evaluating()
    gathering()
    overheads()
    dist.destroy_process_group()
    sys.exit(bool(harness.missed) and os.environ["RANK"] == "0")
