"""The language-model collators, on 64 rows of 50 to 200 tokens."""

import transformers

import batchloom as bl
from benchmarks.collate import TOKENIZER, by_tensordict, compare, random_rows


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    rows = [{"input_ids": row["input_ids"], "attention_mask": row["attention_mask"]} for row in random_rows(64)]

    marked = [{**row, "special_tokens_mask": [1, *[0] * (len(row["input_ids"]) - 2), 1]} for row in rows]
    stock, ours = transformers.DataCollatorForLanguageModeling, bl.Collator(tokenizer, objective=bl.MaskedLM())
    compare("Masked LM", marked, stock, [tokenizer], ours, 10, random_fields=["input_ids", "labels"])

    pairs = [{**row, "labels": other["input_ids"]} for row, other in zip(rows, reversed(rows), strict=True)]
    stock, ours = transformers.DataCollatorForSeq2Seq, bl.Collator(tokenizer, objective=bl.Seq2Seq())
    compare("Seq2seq", pairs, stock, [tokenizer], ours, 12, by_tensordict(pairs))

    tagged = [{**row, "labels": [-100, *(id_ % 9 for id_ in row["input_ids"][1:-1]), -100]} for row in rows]
    stock, ours = transformers.DataCollatorForTokenClassification, bl.Collator(tokenizer)
    compare("Token classification", tagged, stock, [tokenizer], ours, 12, by_tensordict(tagged))

    compare("Flattening", rows, transformers.DataCollatorWithFlattening, [], bl.Collator(tokenizer, pack=True), 3)
