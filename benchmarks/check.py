"""`batchloom check` on a million pre-tokenised rows of 50 to 200 tokens in Parquet: the whole command."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from typer.testing import CliRunner

from batchloom.cli.app import app
from benchmarks.collate import TOKENIZER
from benchmarks.harness import peak_growth, race, report
from benchmarks.predict import MODEL

GROUP_ROWS = 50_000
SECONDS = {"alone": 10, "--tokenizer": 12, "--model": 13}


def write_rows(path, number):
    """The last row of each group has an id past the vocabulary."""
    rng, writer = np.random.default_rng(0), None
    for _ in range(number // GROUP_ROWS):
        offsets = np.r_[0, rng.integers(50, 201, GROUP_ROWS).cumsum()].astype(np.int32)
        ids = rng.integers(1000, 30000, offsets[-1], dtype=np.int32)
        ids[-1] = 40000
        table = pa.table(
            {
                "input_ids": pa.ListArray.from_arrays(offsets, ids),
                "attention_mask": pa.ListArray.from_arrays(offsets, np.ones(len(ids), np.int8)),
                "label": rng.integers(2, size=GROUP_ROWS),
            }
        )
        writer = writer or parquet.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def command(path, *flags):
    done = subprocess.run([sys.executable, "-m", "batchloom", "check", path, "--json", *flags], capture_output=True)
    return json.loads(done.stdout)


def in_this_process(path):
    import batchloom.cli.check  # noqa: F401  Its imports are not part of the growth.

    return lambda: CliRunner().invoke(app, ["check", str(path)], catch_exceptions=False)


def main():
    with tempfile.TemporaryDirectory() as folder:
        path, larger = Path(folder, "million.parquet"), Path(folder, "three-million.parquet")
        write_rows(path, 1_000_000)
        ways = {"alone": [], "--tokenizer": ["--tokenizer", TOKENIZER], "--model": ["--model", MODEL]}
        contenders = {name: lambda flags=flags: command(path, *flags) for name, flags in ways.items()}
        seconds, found = race("Checking 1,000,000 rows", contenders, rounds=3)
        assert found["alone"]["ok"]
        for name in ("--tokenizer", "--model"):
            rows = [fault["row"] for fault in found[name]["faults"]]
            assert rows == list(range(GROUP_ROWS - 1, 1_000_000, GROUP_ROWS))
        for name in ways:
            report(f"check, {name}", seconds[name], " s", at_most=1.25 * SECONDS[name])
        write_rows(larger, 3_000_000)
        report("memory for 1,000,000 rows", peak_growth(in_this_process, path), " MiB", at_most=256)
        report("memory for 3,000,000 rows", peak_growth(in_this_process, larger), " MiB", at_most=256)
