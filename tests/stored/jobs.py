"""The jobs whose folders are kept in `version-1`, as commit 3e35146 wrote them.

To make them again, put that commit's `src` first on `PYTHONPATH` and run `python -m tests.stored.jobs`.
"""

import json
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import torch
import torchmetrics
import transformers as tf
from torch.nn.modules.module import register_module_forward_pre_hook

import batchloom as bl
from tests.cli.commands import run, save
from tests.support import Pooler, a_class, plain, random_lengths, tiny, token_rows, word_tokenizer

FOLDER = Path(__file__).parent / "version-1"
LENGTHS = random_lengths(40, 12)
ROWS = token_rows(LENGTHS, label=a_class, name=lambda rng, n: f"é{n}")


def pooler(name="pooler"):
    model = Pooler()
    model.load_state_dict(torch.load(FOLDER / f"{name}.pt"))
    return model


def pretrained(name, head):
    return getattr(tf, f"AutoModel{head}").from_pretrained(FOLDER / name)


def classify(out, data=ROWS, **options):
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}
    defaults = {"model": pooler(), "keep": ["logits", "states", "name", "loss"], "metrics": metrics, "batch_size": 4}
    collator = bl.Collator(fields={"name": bl.Field(meta=True)})
    return bl.evaluate(data=data, collator=collator, out=out, **{**defaults, **options})


def with_a_teacher(out, temperature=2.0):
    teacher = pooler("teacher")

    @torch.no_grad()
    def step(model, batch):
        inputs = batch["input_ids"], batch["attention_mask"]
        return {"gap": (model(*inputs)["logits"] - teacher(*inputs)["logits"]) / temperature}

    return bl.evaluate(pooler(), ROWS, step=step, keep=["gap"], batch_size=4, out=out)


def perplexity(out, objective=None):
    collator = bl.Collator(objective=objective or bl.CausalLM())
    return bl.evaluate(pretrained("gpt2", "ForCausalLM"), token_rows(LENGTHS), collator, batch_size=4, out=out)


def generate(out, new_tokens=3):
    model, step = pretrained("gpt2", "ForCausalLM"), bl.Generate(new_tokens)
    return bl.evaluate(model, token_rows(LENGTHS), step=step, keep=["sequences"], batch_size=4, out=out)


def mean_over_padding(out):
    """3e35146 warned of this step, and stored its wrong values."""

    def step(model, batch):
        return model(batch["input_ids"])["states"].mean(1)

    return bl.evaluate(pooler(), ROWS, step=step, keep=["output"], batch_size=4, out=out)


def command(out):
    return run("evaluate", FOLDER / "bert", FOLDER / "reviews.jsonl", "--out", out, "--batch-size", 4, "--json")


def loader():
    return bl.loader(ROWS, max_tokens=30, shuffle=True, seed=3)


def joined_pairs(rows):
    sequences = [torch.tensor(row["prompt"] + row[side]) for side in ("chosen", "rejected") for row in rows]
    return {"input_ids": torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True), "n": [row["n"] for row in rows]}


def _loader(fields, form=list, collator=None, **options):
    rows = [{"n": n, **fields(length)} for n, length in enumerate(LENGTHS)]
    return lambda: bl.loader(form(rows), collator, **{"max_tokens": 30, "shuffle": True, "seed": 3, **options})


def _with_length(n):
    return {"input_ids": [5] * n, "length": n}


# Loaders over rows that 3e35146 measured wrongly.
MISMEASURED = {
    "a column": _loader(_with_length, lengths="length", max_tokens=6),
    "a column in a table": _loader(_with_length, pa.Table.from_pylist, lengths="length", max_tokens=6),
    "a column in a stream": _loader(_with_length, iter, lengths="length", max_tokens=6),
    "seconds": _loader(_with_length, lengths=lambda row: row["length"] * 0.9),
    "seconds in a stream": _loader(_with_length, iter, lengths=lambda row: row["length"] * 0.9),
    "listed seconds": _loader(_with_length, lengths=[n * 0.9 for n in LENGTHS]),
    "frames": _loader(lambda n: {"input_features": torch.zeros(4, 9)}, max_tokens=20),
    "pairs": _loader(lambda n: {"prompt": [5] * n, "chosen": [6], "rejected": [7, 7]}, collator=joined_pairs),
}


def rows_in(batches):
    return [plain(batch["n"]) for batch in batches]


HALF_FINISHED = {
    "half-classify": classify,
    "half-stream": lambda out: classify(out, iter(ROWS)),
    "half-teacher": with_a_teacher,
    "half-perplexity": perplexity,
    "half-generate": generate,
    "half-leaking": mean_over_padding,
    "half-command": command,
}


@contextmanager
def _interrupted(passes):
    def count(module, _):
        nonlocal passes
        passes -= isinstance(module, (Pooler, tf.GPT2LMHeadModel, tf.BertForSequenceClassification))
        if passes < 0:
            raise KeyboardInterrupt

    with register_module_forward_pre_hook(count), suppress(KeyboardInterrupt):
        yield


def save_mismeasured():
    saved = {}
    for name, make in MISMEASURED.items():
        (batches := make()).set_epoch(2)
        rest = iter(batches)
        for _ in range(3):
            next(rest)
        saved[name] = {"state": batches.state_dict(), "rest": rows_in(rest)}
    (FOLDER / "mismeasured.json").write_text(json.dumps(saved))


if __name__ == "__main__":
    save_mismeasured()
    for name in ("finished", "finished-command", *HALF_FINISHED):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
    for seed, name in enumerate(("pooler", "teacher")):
        torch.manual_seed(seed)
        torch.save(Pooler().state_dict(), FOLDER / f"{name}.pt")
    tiny("gpt2", "ForCausalLM").save_pretrained(FOLDER / "gpt2")
    save(FOLDER / "bert", "bert", "ForSequenceClassification", word_tokenizer())
    reviews = [{"text": " ".join("ab"[n % 2] * (1 + k % 3) for k in range(n)), "label": n % 2} for n in LENGTHS]
    (FOLDER / "reviews.jsonl").write_text("".join(json.dumps(row) + "\n" for row in reviews))

    classify(FOLDER / "finished")
    command(FOLDER / "finished-command")
    for name, job in HALF_FINISHED.items():
        with _interrupted({"half-teacher": 12, "half-generate": 18}.get(name, 7)):
            job(FOLDER / name)

    batches = loader()
    batches.set_epoch(2)
    rest = iter(batches)
    for _ in range(5):
        next(rest)
    state = batches.state_dict()
    (FOLDER / "loader.json").write_text(json.dumps({"state": state, "rest": [batch.row_ids for batch in rest]}))
