"""One shuffled epoch of a `datasets.Dataset` on disk, in batches of 64. Making the loader is part of the time."""

import tempfile

import datasets
import transformers
from torch.utils.data import DataLoader

import batchloom as bl
from benchmarks.collate import TOKENIZER, random_rows
from benchmarks.harness import race, report


def tokens_in(loader):
    return sum(int(batch["attention_mask"].numpy().sum()) for batch in loader)


def compare(title, dataset, tokenizer, shuffle, at_least):
    stock, ours = transformers.DataCollatorWithPadding(tokenizer), bl.Collator(tokenizer)
    kept = bl.loader(dataset, ours, batch_size=64, shuffle=shuffle)
    seconds, tokens = race(
        f"An epoch of {len(dataset):,} rows, {title}",
        {
            "DataLoader": lambda: tokens_in(DataLoader(dataset, 64, shuffle, collate_fn=stock)),
            "batchloom": lambda: tokens_in(bl.loader(dataset, ours, batch_size=64, shuffle=shuffle)),
            "batchloom, a later epoch": lambda: tokens_in(kept),
        },
        rounds=5,
    )
    assert len(set(tokens.values())) == 1
    report(f"loading, {title}", seconds["DataLoader"] / seconds["batchloom"], at_least=at_least)
    report("a later epoch", seconds["DataLoader"] / seconds["batchloom, a later epoch"], at_least=40)


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    with tempfile.TemporaryDirectory() as folder:
        datasets.Dataset.from_list(random_rows(12800)).save_to_disk(folder)
        dataset = datasets.load_from_disk(folder)
        compare("shuffled by the loader", dataset, tokenizer, True, 40)
        compare("after Dataset.shuffle()", dataset.shuffle(seed=0), tokenizer, False, None)
