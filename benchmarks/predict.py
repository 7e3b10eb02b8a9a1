"""DistilBERT's logits for every row of a file, beside `Trainer.predict`."""

import json
import tempfile

import datasets
import torch
import transformers

import batchloom as bl
from benchmarks.harness import public_data, race, report
from benchmarks.peers import DEFAULT, LIMIT, OURS, OWN_SHARE, own_share, real_tokens_alone, report_evaluation, trainers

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
    def ours():
        return bl.evaluate(model, dataset, bl.Collator(tokenizer), keep=["logits"], progress=False)

    with tempfile.TemporaryDirectory() as folder:
        peers, order = trainers(model, transformers.DataCollatorWithPadding(tokenizer), dataset, folder, "predict")
        limit = real_tokens_alone(model, dataset["input_ids"])
        seconds, found = race(f"Predicting {title}", {**peers, OURS: ours, LIMIT: limit}, rounds=3)
    logits = found[OURS].padded("logits")
    torch.testing.assert_close(logits, torch.from_numpy(found[DEFAULT].predictions), rtol=0, atol=1e-3)
    torch.testing.assert_close(logits[order], torch.from_numpy(found[list(peers)[-1]].predictions), rtol=0, atol=1e-3)
    report("padding", 100 * found[OURS].stats["padding"], "%")
    report_evaluation(f"predicting {title}", seconds, peers, at_least)
    report(
        f"batchloom's own share of predicting {title}", 100 * own_share(model, ours), "%", at_most=4, target=OWN_SHARE
    )


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    cases = ("SST-2", sst2(), (1.6, 0.9)), ("AlpacaEval prompts", prompts(), (1.9, 0.8))
    for title, (texts, labels), at_least in cases:
        dataset = datasets.Dataset.from_dict({**tokenizer(texts, truncation=True), **labels})
        compare(title, model, tokenizer, dataset, at_least)
