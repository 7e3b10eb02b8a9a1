"""Perplexity on the first 96 non-blank lines of WikiText-2, beside `Trainer.evaluate`."""

import itertools
import tempfile

import datasets
import transformers

import batchloom as bl
from benchmarks.harness import peak_growth, public_data, race, report
from benchmarks.peers import DEFAULT, LIMIT, OURS, real_tokens_alone, report_evaluation, trainers

MODELS = {"causal": "distilbert/distilgpt2", "masked": "distilbert/distilbert-base-uncased"}
LEAST_GAINS = {"causal": (1.85, 0.8), "masked": (2.45, 1.2)}


def contenders(kind, folder, tuned=True):
    is_masked = kind == "masked"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[kind])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    head = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    model = head.from_pretrained(MODELS[kind])
    for weight in model.parameters():
        weight.sum()  # Weights are mapped lazily. Touched now, they count as the loaded model and not as growth.
    lines = filter(None, map(str.strip, public_data("wikitext2/valid.txt").read_text("utf-8").splitlines()))
    dataset = datasets.Dataset.from_dict(dict(tokenizer(list(itertools.islice(lines, 96)))))
    stock = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=is_masked)
    peers, _ = trainers(model, stock, dataset, folder, "evaluate", sizes=(2, 4, 8) if tuned else ())
    collator = bl.Collator(tokenizer, objective=bl.MaskedLM() if is_masked else bl.CausalLM())
    return peers, {
        OURS: lambda: bl.evaluate(model, dataset, collator, progress=False).metrics["loss"],
        LIMIT: real_tokens_alone(model, dataset["input_ids"], scored=0.15 if is_masked else 1),
    }


def ours(kind, folder):
    return contenders(kind, folder, tuned=False)[1][OURS]


def main():
    with tempfile.TemporaryDirectory() as folder:
        for kind in MODELS:
            peers, others = contenders(kind, folder)
            seconds, found = race(f"Evaluating a {kind} model", peers | others, rounds=3)
            print(f"  losses: {found[DEFAULT]['eval_loss']:.5f} from Trainer, {found[OURS]:.5f} from batchloom")
            report_evaluation(f"{kind} perplexity", seconds, peers, LEAST_GAINS[kind])
            report(
                f"batchloom above the {kind} model", peak_growth(ours, kind, folder), " MiB", at_most=365, target=300
            )
