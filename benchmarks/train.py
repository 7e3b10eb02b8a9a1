"""One training epoch of a classifier on AlpacaEval's prompts, whose lengths have a long tail."""

import tempfile

import datasets
import transformers

import batchloom as bl
from batchloom import hf
from benchmarks.embed import MODEL
from benchmarks.harness import race, report, trainer
from benchmarks.peers import DEFAULT, GROUPED, LIMIT, OURS
from benchmarks.predict import prompts

STOCK_BATCH_ROWS = 8


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = tokenizer(prompts()[0], truncation=True)["input_ids"]
    mean_length = round(sum(map(len, rows)) / len(rows))

    def contender(rows, collator, kind=transformers.Trainer, options=(), **arguments):
        dataset = datasets.Dataset.from_dict({"input_ids": rows, "label": [len(ids) % 2 for ids in rows]})
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
        settings = {"num_train_epochs": 1, "save_strategy": "no", **arguments}
        made = trainer(model, collator, folder, kind, {"train_dataset": dataset, **dict(options)}, **settings)
        return lambda: made.train().global_step

    stock = transformers.DataCollatorWithPadding(tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            DEFAULT: contender(rows, stock),
            GROUPED: contender(rows, stock, train_sampling_strategy="group_by_length"),
            # As many real tokens a step as the stock batches have, so that fewer steps are not the gain.
            OURS: contender(rows, bl.Collator(tokenizer), hf.Trainer, {"max_tokens": STOCK_BATCH_ROWS * mean_length}),
            LIMIT: contender([[2000] * mean_length] * len(rows), stock),
        }
        seconds, steps = race("Training for an epoch", contenders, rounds=3)
    print(f"  optimiser steps: {steps}")
    report("a training epoch, beside the defaults", seconds[DEFAULT] / seconds[OURS], at_least=2.3)
    report("a training epoch, beside grouping by length", seconds[GROUPED] / seconds[OURS], at_least=1.15)
    report("our time over the limit's", seconds[OURS] / seconds[LIMIT])
