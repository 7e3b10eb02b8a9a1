"""The language-model collators, on 64 rows of 50 to 200 tokens."""

import torch
import transformers

import batchloom as bl
from benchmarks.collate import TOKENIZER, random_rows
from benchmarks.harness import race, report


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    rows = [{"input_ids": row["input_ids"], "attention_mask": row["attention_mask"]} for row in random_rows(64)]
    marked = [{**row, "special_tokens_mask": [1, *[0] * (len(row["input_ids"]) - 2), 1]} for row in rows]
    pairs = [{**row, "labels": other["input_ids"]} for row, other in zip(rows, reversed(rows), strict=True)]
    tagged = [{**row, "labels": [-100, *(id_ % 9 for id_ in row["input_ids"][1:-1]), -100]} for row in rows]
    cases = [
        (
            "masked LM",
            marked,
            transformers.DataCollatorForLanguageModeling(tokenizer),
            {"objective": bl.MaskedLM()},
            15,
        ),
        ("seq2seq", pairs, transformers.DataCollatorForSeq2Seq(tokenizer), {"objective": bl.Seq2Seq()}, 15),
        ("token classification", tagged, transformers.DataCollatorForTokenClassification(tokenizer), {}, 15),
        ("flattening", rows, transformers.DataCollatorWithFlattening(), {"pack": True}, 4),
    ]
    for title, data, stock, options, at_least in cases:
        compare(title, data, stock, bl.Collator(tokenizer, **options), at_least)


def compare(title, rows, stock, ours, at_least):
    seconds, batches = race(
        f"Collating for {title}", {"stock": lambda: stock(rows), "batchloom": lambda: ours(rows)}, rounds=25, calls=40
    )
    for name, expected in batches["stock"].items():
        is_random = title == "masked LM" and name != "attention_mask"
        assert batches["batchloom"][name].shape == expected.shape
        assert is_random or torch.equal(batches["batchloom"][name], expected)
    report(f"collating for {title}", seconds["stock"] / seconds["batchloom"], at_least=at_least)
