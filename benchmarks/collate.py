"""One batch of 64 rows of 50 to 200 tokens."""

import random

import numpy as np
import pyarrow as pa
import tensordict
import torch
import transformers

import batchloom as bl
from benchmarks.harness import race, report

TOKENIZER = "distilbert/distilbert-base-uncased"
STOCK, BEST, OURS, LIMIT = "stock", "stock, through NumPy", "batchloom", "limit: copying the finished batch"


def random_rows(number):
    rng = random.Random(0)
    rows = [[101, *(rng.randrange(1000, 30000) for _ in range(rng.randint(48, 198))), 102] for _ in range(number)]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), "label": rng.randrange(2)} for ids in rows]


class ThroughNumPy:
    """A stock collator at its quickest setting, `return_tensors="np"`, with the arrays wrapped as tensors."""

    def __init__(self, kind, *args):
        self.collator = kind(*args, return_tensors="np")

    def __call__(self, rows):
        return {name: torch.from_numpy(values) for name, values in self.collator(rows).items()}


def copy_of(batch):
    return {name: tensor.clone() for name, tensor in batch.items() if torch.is_tensor(tensor)}


def as_tensordicts(rows):
    """Through NumPy, which reads lists sooner than `torch.tensor` does. tensordict pads no value without an axis."""
    named = ({"labels" if name == "label" else name: value for name, value in row.items()} for row in rows)
    return [
        tensordict.TensorDict({name: torch.from_numpy(np.array(value, ndmin=1)) for name, value in row.items()})
        for row in named
    ]


def by_tensordict(rows):
    """Contenders for fields that need nothing but padding."""

    def pad(tensordicts):
        return tensordict.pad_sequence(tensordicts, padding_value={name: -100 * (name == "labels") for name in names})

    ready = as_tensordicts(rows)
    names = list(ready[0].keys())
    return {"tensordict": lambda: pad(as_tensordicts(rows)), "tensordict, given TensorDicts": lambda: pad(ready)}


def compare(title, rows, kind, args, ours, at_least, more=(), random_fields=()):
    """Races the stock collator `kind(*args)`, `ours` and `more`, and checks that all give the same batch."""
    stock, best, finished = kind(*args), ThroughNumPy(kind, *args), ours(rows)
    contenders = {STOCK: lambda: stock(rows), BEST: lambda: best(rows), OURS: lambda: ours(rows), **dict(more)}
    seconds, batches = race(
        f"{title}, beside {kind.__name__}", {**contenders, LIMIT: lambda: copy_of(finished)}, 25, 20
    )
    for contender, batch in batches.items():
        for name, expected in batches[STOCK].items():
            found = batch[name].squeeze(1) if expected.ndim == 1 and "tensordict" in contender else batch[name]
            assert found.shape == expected.shape, (contender, name)
            assert name in random_fields or torch.equal(found, expected), (contender, name)
    report(f"{title.lower()}, beside the stock defaults", seconds[STOCK] / seconds[OURS], at_least=at_least)
    for peer in (name for name in contenders if name != STOCK and not name.startswith(OURS)):
        report(f"beside {peer}", seconds[peer] / seconds[OURS], at_least=1)
    report("our time over the limit's", seconds[OURS] / seconds[LIMIT])
    return seconds


def main():
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(TOKENIZER), random_rows(64)
    table, ours, arrow = pa.Table.from_pylist(rows), bl.Collator(tokenizer), f"{OURS}, given an Arrow table"
    more = {arrow: lambda: ours(table), **by_tensordict(rows)}
    seconds = compare("Padding", rows, transformers.DataCollatorWithPadding, [tokenizer], ours, 14, more)
    report("padding an Arrow table, beside the stock defaults", seconds[STOCK] / seconds[arrow])
