"""DistilBERT's logits for every row of a file, beside `Trainer.predict`."""

import json
import tempfile

import datasets
import torch
import transformers

import batchloom as bl
from benchmarks.harness import public_data, race, report, trainer

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def sst2():
    sentences, labels = zip(
        *(line.split("\t") for line in public_data("sst2/dev.tsv").read_text("utf-8").splitlines()[1:]), strict=True
    )
    return list(sentences), {"label": list(map(int, labels))}


def prompts():
    with public_data("instructions/prompts.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines], {}


def compare(title, model, tokenizer, dataset, at_least):
    with tempfile.TemporaryDirectory() as folder:
        stock = trainer(model, transformers.DataCollatorWithPadding(tokenizer), folder)
        seconds, found = race(
            f"Predicting {title}",
            {
                "Trainer.predict": lambda: stock.predict(dataset).predictions,
                "batchloom": lambda: bl.evaluate(
                    model, dataset, bl.Collator(tokenizer), keep=["logits"], progress=False
                ),
            },
            rounds=3,
        )
    expected = torch.from_numpy(found["Trainer.predict"])
    torch.testing.assert_close(found["batchloom"].padded("logits"), expected, rtol=0, atol=1e-3)
    report("padding", 100 * found["batchloom"].stats["padding"], "%")
    report(f"predicting {title}", seconds["Trainer.predict"] / seconds["batchloom"], at_least=at_least)


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    for title, (texts, labels), at_least in (("SST-2", sst2(), 1.7), ("AlpacaEval prompts", prompts(), 2.3)):
        dataset = datasets.Dataset.from_dict({**tokenizer(texts, truncation=True), **labels})
        compare(title, model, tokenizer, dataset, at_least)
