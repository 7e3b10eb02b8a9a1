"""One batch of 64 rows of 50 to 200 tokens."""

import random

import pyarrow as pa
import torch
import transformers

import batchloom as bl
from benchmarks.harness import race, report

TOKENIZER = "distilbert/distilbert-base-uncased"


def random_rows(number):
    rng = random.Random(0)
    rows = [[101, *(rng.randrange(1000, 30000) for _ in range(rng.randint(48, 198))), 102] for _ in range(number)]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), "label": rng.randrange(2)} for ids in rows]


def main():
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(TOKENIZER), random_rows(64)
    table, stock, ours = (
        pa.Table.from_pylist(rows),
        transformers.DataCollatorWithPadding(tokenizer),
        bl.Collator(tokenizer),
    )
    finished = ours(rows)
    seconds, batches = race(
        "Padding 64 rows",
        {
            "DataCollatorWithPadding": lambda: stock(rows),
            "batchloom, Python rows": lambda: ours(rows),
            "batchloom, Arrow table": lambda: ours(table),
            "limit: copying the finished batch": lambda: {name: tensor.clone() for name, tensor in finished.items()},
        },
        rounds=15,
        calls=50,
    )
    for batch in batches.values():
        torch.testing.assert_close(dict(batch), dict(batches["DataCollatorWithPadding"]))
    report("collating Python rows", seconds["DataCollatorWithPadding"] / seconds["batchloom, Python rows"], at_least=15)
    report("collating an Arrow table", seconds["DataCollatorWithPadding"] / seconds["batchloom, Arrow table"])
