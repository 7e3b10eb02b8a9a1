"""How full packs are on GSM8K, and the time to plan a million rows beside trl's `pack_dataset`."""

import json

import datasets
import numpy as np
import pyarrow as pa
import transformers
import trl

import batchloom as bl
from benchmarks.harness import public_data, race, report

CAPACITY = 1024


def main():
    tokenizer, collator = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"), bl.Collator(pack=True)
    with public_data("gsm8k/test.jsonl").open(encoding="utf-8") as lines:
        rows = [tokenizer("{question}\n{answer}".format(**json.loads(line))) for line in lines]
    widths = [batch["input_ids"].numel() for batch in bl.loader(rows, collator, max_tokens=CAPACITY)]
    assert max(widths) <= CAPACITY
    print(f"\nPacking GSM8K at {CAPACITY} tokens")
    report("packs are full to", 100 * sum(widths) / (CAPACITY * len(widths)), "%", at_least=98.5)

    lengths = np.random.default_rng(0).choice([len(row["input_ids"]) for row in rows], 10**6)
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    dataset = datasets.Dataset(
        pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))}),
        fingerprint="lengths",
    )
    seconds, packs = race(
        "A million rows of GSM8K's lengths",
        {
            "trl.pack_dataset": lambda: len(trl.pack_dataset(dataset, CAPACITY)),
            "batchloom, the plan": lambda: len(list(bl.loader(dataset, collator, max_tokens=CAPACITY).batch_sampler)),
        },
        rounds=3,
    )
    print(f"  packs: {packs}")
    report("planning a million rows", seconds["batchloom, the plan"], " s", at_most=3)
    report("planning beside trl", seconds["trl.pack_dataset"] / seconds["batchloom, the plan"], at_least=1)
