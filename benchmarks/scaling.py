"""Each public call on some rows and on ten times as many. The model does next to nothing, so the time is ours."""

import collections
import gc
import itertools
import logging
import random
import tempfile
import time
from pathlib import Path

import torch
import torchmetrics
from lightning.pytorch import LightningModule
from lightning.pytorch import Trainer as LightningTrainer
from transformers import AutoTokenizer

import batchloom as bl
from batchloom import hf
from batchloom.lightning import DataModule, Evaluation
from benchmarks.harness import GROWTH, forget_peak, mebibytes, report, return_freed_blocks, trainer

ROWS = 10_000
FEWEST_TURNS, FEWEST_SECONDS = 3, 3
# Below this, a peak is the allocator's doing.
FEWEST_MEBIBYTES = 8


class Cheap(LightningModule):
    def forward(self, input_ids, attention_mask, labels):
        logits = torch.stack([input_ids[:, 0], attention_mask.sum(1)], 1) / 100
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    def validation_step(self, batch):
        return self(**batch)


def drain(items):
    collections.deque(items, maxlen=0)


def calls(number, folder):
    rng, model, names = random.Random(0), Cheap(), itertools.count()
    rows = [{"input_ids": [rng.randrange(5, 99)] * rng.randint(4, 60), "label": row % 2} for row in range(number)]
    documents = [{"input_ids": row["input_ids"]} for row in rows]
    options = {"keep": ["logits", "input_ids"], "max_tokens": 4096, "progress": False}
    masking = bl.Collator(objective=bl.MaskedLM(mask_id=1, vocab_size=99))
    batch, results = bl.collate(rows), bl.evaluate(model, rows, out=folder / "kept", **options)
    words, metrics = [token // 2 for token in range(number * 10)], {"f1": torchmetrics.F1Score("binary")}
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts = [{"prompt": f"What follows {row}?", "completion": f" It is {row + 1}."} for row in range(number)]
    scored = bl.evaluate(model, rows, metrics=metrics, max_tokens=4096, progress=False)
    sevenths = [row % 7 for row in range(number)]
    return {
        "encode": lambda: bl.encode(texts, tokenizer),
        "collate": lambda: bl.collate(rows),
        "Batch.rows": batch.rows,
        "Batch.select": lambda: batch.select(range(0, number, 2)),
        "align_tags": lambda: bl.align_tags(words, [0] * (number * 5)),
        "loader": lambda: drain(bl.loader(rows, max_tokens=4096, shuffle=True)),
        "loader, a masked stream": lambda: drain(bl.loader(iter(documents), masking, max_tokens=4096)),
        "loader, packs": lambda: drain(bl.loader(documents, bl.Collator(pack=True), max_tokens=4096)),
        "chunk": lambda: bl.chunk(documents, 128),
        "check": lambda: bl.check(rows, bl.Collator()),
        "evaluate": lambda: bl.evaluate(model, rows, metrics=metrics, **options),
        "evaluate, out=": lambda: bl.evaluate(model, rows, out=folder / str(next(names)), **options),
        "predict": lambda: drain(bl.predict(model, iter(rows), **options)),
        "Results.open and every row": lambda: drain(bl.Results.open(folder / "kept")),
        "Results.padded": lambda: results.padded("input_ids"),
        "Results.to_arrow": results.to_arrow,
        "Results.export": lambda: results.export(folder / "rows.parquet"),
        "Results.by": lambda: scored.by(sevenths),
        "compare": lambda: bl.compare(results, results),
        "compare, F1 by clusters": lambda: bl.compare(scored, scored, cluster=[row // 4 for row in range(number)]),
        "gather": lambda: bl.gather(dict(batch)),
        "pad_across_processes": lambda: bl.pad_across_processes(dict(batch)),
        "hf.Trainer.predict": lambda: trainer(model, bl.Collator(), folder, hf.Trainer, {"max_tokens": 4096}).predict(
            rows
        ),
        "lightning.Evaluation": lambda: LightningTrainer(callbacks=[Evaluation(keep="logits")], **quiet).validate(
            model, DataModule(val=rows, max_tokens=4096), verbose=False
        ),
    }


def peak_of(call):
    before = forget_peak()
    call()
    return max(mebibytes("VmHWM") - before, FEWEST_MEBIBYTES)


def seconds_of(few, many):
    """A call's least time in several turns. The smaller is timed ten times over, with all its results kept.

    One short call would often slip between the garbage collections and other programs' work that a long one meets.
    """
    seconds, until = {few: [], many: []}, time.perf_counter() + FEWEST_SECONDS
    while len(seconds[many]) < FEWEST_TURNS or time.perf_counter() < until:
        for call, times in (few, 10), (many, 1):
            started = time.perf_counter()
            kept = [call() for _ in range(times)]
            seconds[call].append((time.perf_counter() - started) / times)
            del kept
    return min(seconds[few]), min(seconds[many])


def main():
    return_freed_blocks(2**20)  # Or only the larger size would pay for new pages.
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    print(f"\n{10 * ROWS:,} rows over {ROWS:,}")
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        few, many = calls(ROWS, Path(first)), calls(10 * ROWS, Path(second))
        gc.freeze()  # Or a full collection would charge all these rows to whichever call it falls into.
        for name in few:
            peak, higher_peak = peak_of(few[name]), peak_of(many[name])
            seconds, more_seconds = seconds_of(few[name], many[name])
            report(f"{name}: time ({more_seconds:.3f} s)", more_seconds / seconds, **GROWTH)
            report(f"{name}: memory ({higher_peak:.0f} MiB)", higher_peak / peak, **GROWTH)
