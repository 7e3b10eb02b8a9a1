"""Keeping outputs, in memory and on disk. The step only hands out hidden states, so all the time is the keeping."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers
from transformers.trainer_pt_utils import EvalLoopContainer

import batchloom as bl
from benchmarks.harness import GROWTH, peak_growth, race, report
from benchmarks.predict import MODEL, prompts

LARGE_ROWS = 27400


def table_with(lengths):
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))})


def table_of(number, shortest, longest):
    return table_with(np.random.default_rng(0).integers(shortest, longest + 1, number))


def prompt_lengths():
    """1,600 real lengths, which have a long tail."""
    encoded = transformers.AutoTokenizer.from_pretrained(MODEL)(prompts()[0], truncation=True)
    return [len(ids) for ids in encoded["input_ids"] * 2][:1600]


def mebibytes(table, hidden):
    return len(table["input_ids"].chunk(0).values) * hidden * 4 / 2**20


def states(batch, hidden):
    return torch.full((*batch["input_ids"].shape, hidden), 0.5)


def keep(table, hidden, **options):
    return bl.evaluate(
        None, table, step=lambda _, batch: states(batch, hidden), keep=["output"], progress=False, **options
    )


def stock(table, hidden):
    """What `Trainer` does with its outputs under `eval_accumulation_steps=1`."""
    container = EvalLoopContainer()
    for batch in bl.loader(table, batch_size=8):
        container.add(states(batch, hidden))
        container.to_cpu_and_numpy()
    return container.get_arrays()


def prepared(name, *options):
    keep(table_of(16, 1, 9), 8)  # The first call loads code, which is not what is being measured.
    small, large = table_with(prompt_lengths()), table_of(LARGE_ROWS, 64, 192)
    return {
        "stock": lambda: stock(small, 256),
        "memory": lambda: keep(small, 256, batch_size=8),
        "disk": lambda: keep(large, 768, out=options[0]),
    }[name]


def compare(title, table, at_least):
    real = mebibytes(table, 256)
    contenders = {"EvalLoopContainer": lambda: stock(table, 256), "batchloom": lambda: keep(table, 256, batch_size=8)}
    seconds, found = race(f"Keeping {real:.0f} MiB of hidden states from 200 batches, {title}", contenders, rounds=3)
    assert np.array_equal(
        found["batchloom"].padded("output") == 0.5, (found["EvalLoopContainer"] == 0.5) & real_positions(table)
    )
    report(f"keeping in memory, {title}", seconds["EvalLoopContainer"] / seconds["batchloom"], at_least=at_least)
    return real


def in_memory():
    compare("even lengths", table_of(1600, 4, 80), None)
    real = compare("the prompts' lengths", table_with(prompt_lengths()), 30)
    report("the stock peak over the real data", peak_growth(prepared, "stock") / real)
    report("our peak over the real data", peak_growth(prepared, "memory") / real, at_most=1.3)


def real_positions(table):
    return bl.collate(table)["attention_mask"].bool().numpy()[..., None]


def plain_write(file, size):
    block, started = bytes([1]) * 2**25, time.perf_counter()
    with file.open("wb", buffering=0) as stream:
        for _ in range(round(size / 32)):
            stream.write(block)
            os.fsync(stream.fileno())
    seconds = time.perf_counter() - started
    file.unlink()
    return seconds


def on_disk(folder):
    def timed(table):
        shutil.rmtree(folder / "timed", ignore_errors=True)
        started = time.perf_counter()
        keep(table, 768, out=folder / "timed")
        return time.perf_counter() - started

    large = table_of(LARGE_ROWS, 64, 192)
    print(f"\nWriting {mebibytes(large, 768) / 1024:.1f} GiB of hidden states")
    report("unshared memory", peak_growth(prepared, "disk", folder / "timed", measure="RssAnon"), " MiB", at_most=500)
    tenth, whole = np.median([[timed(large.slice(0, LARGE_ROWS // 10)), timed(large)] for _ in range(3)], axis=0)
    report("the time (median of 3)", whole, " s")
    report("ten times the rows take", whole / tenth, **GROWTH)
    shutil.rmtree(folder / "timed")
    tenth, whole = (plain_write(folder / "plain", mebibytes(large, 768) / share) for share in (10, 1))
    report("limit: a plain write and sync of as many bytes", whole, " s")
    report("limit: ten times the bytes take", whole / tenth)

    keep(table_of(10**6, 4, 12), 16, out=folder / "million", max_tokens=8192)
    seconds, found = race(
        "A million short rows", {"Results.open and one row": lambda: bl.Results.open(folder / "million")[-1]}, rounds=5
    )
    assert found["Results.open and one row"]["output"].shape[1] == 16
    report("opening a million rows", seconds["Results.open and one row"], " s", at_most=1)


def main():
    in_memory()
    with tempfile.TemporaryDirectory() as folder:
        on_disk(Path(folder))
