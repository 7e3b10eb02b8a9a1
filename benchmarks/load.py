"""One shuffled epoch of a `datasets.Dataset` on disk, in batches of 64. Making the loader is part of the time."""

import tempfile

import datasets
import torch
import transformers
from torch.utils.data import DataLoader

import batchloom as bl
from benchmarks.collate import TOKENIZER, ThroughNumPy, copy_of, random_rows
from benchmarks.harness import race, report

FIRST, LATER, LIMIT = "batchloom", "batchloom, a later epoch", "limit: copying the finished batches"


def rows_in(batches):
    return sum(len(batch["input_ids"]) for batch in batches)


def compare(title, dataset, tokenizer, shuffle, **bounds):
    stock, ours = transformers.DataCollatorWithPadding(tokenizer), bl.Collator(tokenizer)
    best = ThroughNumPy(transformers.DataCollatorWithPadding, tokenizer)
    kept = bl.loader(dataset, ours, batch_size=64, shuffle=shuffle)
    finished = list(kept)
    assert sorted(row for batch in finished for row in batch.row_ids) == list(range(len(dataset)))
    for batch in finished:
        torch.testing.assert_close(dict(batch), dict(stock(dataset.__getitems__(batch.row_ids))))
    tuned = {
        "DataLoader, through NumPy": lambda: rows_in(DataLoader(dataset, 64, shuffle, collate_fn=best)),
        "the same, with two workers": lambda: rows_in(DataLoader(dataset, 64, shuffle, collate_fn=best, num_workers=2)),
    }
    seconds, rows = race(
        f"An epoch of {len(dataset):,} rows, {title}",
        {
            "DataLoader": lambda: rows_in(DataLoader(dataset, 64, shuffle, collate_fn=stock)),
            **tuned,
            FIRST: lambda: rows_in(bl.loader(dataset, ours, batch_size=64, shuffle=shuffle)),
            LATER: lambda: rows_in(kept),
            LIMIT: lambda: rows_in(map(copy_of, finished)),
        },
        rounds=7,
    )
    assert set(rows.values()) == {len(dataset)}
    report(f"loading, {title}", seconds["DataLoader"] / seconds[FIRST], **bounds)
    report(f"a later epoch, {title}", seconds["DataLoader"] / seconds[LATER])
    best_gain = min(map(seconds.get, tuned)) / seconds[FIRST]
    report("the first epoch, beside the best stock setting", best_gain, at_least=12 if shuffle else 3.5)
    report("a later epoch's time over the limit's", seconds[LATER] / seconds[LIMIT])


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    with tempfile.TemporaryDirectory() as folder:
        datasets.Dataset.from_list(random_rows(12800)).save_to_disk(folder)
        dataset = datasets.load_from_disk(folder)
        compare("shuffled by the loader", dataset, tokenizer, True, at_least=30, target=40)
        compare("after Dataset.shuffle()", dataset.shuffle(seed=0), tokenizer, False)
