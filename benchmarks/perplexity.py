"""Perplexity on the first 96 non-blank lines of WikiText-2, beside `Trainer.evaluate`."""

import itertools
import tempfile

import datasets
import transformers

import batchloom as bl
from benchmarks.harness import peak_growth, public_data, race, report, trainer

MODELS = {"causal": "distilbert/distilgpt2", "masked": "distilbert/distilbert-base-uncased"}


def contenders(kind, folder):
    is_masked = kind == "masked"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[kind])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    head = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    model = head.from_pretrained(MODELS[kind])
    for weight in model.parameters():
        weight.sum()  # Weights are mapped lazily. Touched now, they count as the loaded model and not as growth.
    lines = filter(None, map(str.strip, public_data("wikitext2/valid.txt").read_text("utf-8").splitlines()))
    dataset = datasets.Dataset.from_dict(dict(tokenizer(list(itertools.islice(lines, 96)))))
    stock = trainer(model, transformers.DataCollatorForLanguageModeling(tokenizer, mlm=is_masked), folder)
    collator = bl.Collator(tokenizer, objective=bl.MaskedLM() if is_masked else bl.CausalLM())
    return {
        "Trainer.evaluate": lambda: stock.evaluate(dataset)["eval_loss"],
        "batchloom": lambda: bl.evaluate(model, dataset, collator, progress=False).metrics["loss"],
    }


def contender(kind, folder, name):
    return contenders(kind, folder)[name]


def main():
    with tempfile.TemporaryDirectory() as folder:
        for kind in MODELS:
            seconds, losses = race(f"Evaluating a {kind} model", contenders(kind, folder), rounds=3)
            print(f"  losses: {losses}")
            report(f"{kind} perplexity", seconds["Trainer.evaluate"] / seconds["batchloom"], at_least=2.5)
            for name, at_most in (("Trainer.evaluate", None), ("batchloom", 300)):
                report(
                    f"{name} above the {kind} model",
                    peak_growth(contender, kind, folder, name),
                    " MiB",
                    at_most=at_most,
                )
