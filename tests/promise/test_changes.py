"""Whatever is drawn to change between a stop and a resume, the resume is refused or right, and never a mix.

The seeds are chosen as in `test_promise.py`.
"""

import copy
import itertools
import json
import random
import traceback
import warnings

import pytest
import torch
from torch.nn import functional

import batchloom as bl
from tests.promise import draws
from tests.promise.test_promise import seeds
from tests.support import VOCAB, Pooler, a_class, alone, assert_close, plain


def change_a_token(job, rng):
    ids = rng.choice(job.rows)["input_ids"]
    place = rng.randrange(len(ids))
    ids[place] = 5 + (ids[place] - 4) % (VOCAB - 5)


def change_a_label(job, rng):
    row = rng.choice(job.rows)
    row["labels"] = (row["labels"] + 1) % 3


def swap_two_rows(job, rng):
    first, second = rng.sample(range(len(job.rows)), 2)
    job.rows[first], job.rows[second] = job.rows[second], job.rows[first]


def setting(name, draw):
    return lambda job, rng: setattr(job, name, draw(job, rng))


DATA_CHANGES = {
    "a token": change_a_token,
    "a label": change_a_label,
    "two rows swapped": swap_two_rows,
    "fewer rows": setting("rows", lambda job, rng: job.rows[: rng.randrange(1, len(job.rows))]),
    "more rows": setting("rows", lambda job, _: [*job.rows, {**job.rows[0], "n": len(job.rows)}]),
}
CHANGES = DATA_CHANGES | {
    "one token's weights": setting("nudged_token", lambda job, rng: rng.choice(rng.choice(job.rows)["input_ids"])),
    "a hook": setting("bias", lambda *_: 0.5),
    "the step": setting("temperature", lambda *_: 1.1),
    "a threshold": setting("threshold", lambda job, _: job.logits_alone()[:, 0].median().item() + 1e-3),
    "what is kept": setting("keep", lambda job, _: [*job.keep, "pooled"]),
    "the longest row": setting("max_length", lambda *_: 2),
}
HARMLESS = {
    "nothing": lambda *_: None,
    "the budget": setting("budget", lambda job, rng: draws.draw_budget(rng, len(job.rows))),
    "the ranks": setting("ranks", lambda job, _: job.ranks % 2 + 1),
}


class Job:
    """Plain values, so that it can be sent to the ranks."""

    def __init__(self, rng):
        self.rows = draws.draw_rows(rng, rng.randint(8, 30), (3, 12), lambda rng, _: {"labels": a_class(rng, _)}, [])
        self.source, self.ranks = draws.draw_source(rng, len(self.rows)), min(draws.draw_ranks(rng), 2)
        self.budget, self.keep = draws.draw_budget(rng, len(self.rows)), ["logits", "is_high", "n"]
        self.threshold = 0.0
        self.nudged_token, self.bias, self.temperature, self.max_length = None, 0.0, 1.0, None
        self.seed, self.shuffle, self.window = rng.randrange(9), rng.random() < 0.5, rng.choice([None, 8])

    def __repr__(self):
        return repr({**vars(self), "rows": len(self.rows)})

    def changed(self, change, rng):
        change(job := copy.deepcopy(self), rng)
        return job

    def model(self):
        torch.manual_seed(0)
        model = Pooler()
        if self.nudged_token is not None:
            model.embed.weight.data[self.nudged_token] += 1
        model.head.register_forward_hook(lambda _, __, logits: logits + self.bias * torch.arange(3))
        return model

    def data(self):
        return draws.SOURCES[self.source](self.rows)

    def logits_alone(self):
        model = self.model()
        rows = [alone(model, {"input_ids": row["input_ids"][: self.max_length]})["logits"] for row in self.rows]
        return torch.cat(rows) / self.temperature


def evaluate(_, job, out, failing_row=None):
    """The error's text, if there is one. Raising it would cost the pool its processes."""

    def step(model, batch):
        if failing_row in batch.row_ids:
            raise RuntimeError("stopped")
        outputs = model(batch["input_ids"], batch["attention_mask"])
        logits = outputs["logits"] / job.temperature
        return {**outputs, "logits": logits, "is_high": logits[:, 0] > job.threshold}

    collator = bl.Collator(max_length=job.max_length, overflow="truncate")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "truncated ")
        try:
            bl.evaluate(job.model(), job.data(), collator, step=step, keep=job.keep, out=out, **job.budget)
        except bl.BatchError as error:
            return str(error)
        except Exception:
            return traceback.format_exc()
    return None


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("seed", range(14) if seeds() == range(30) else seeds())  # By default, each change once.
def test_a_folder_is_refused_or_right_after_any_change(seed, tmp_path):
    rng = random.Random(seed)
    name = [*CHANGES, *HARMLESS][seed % (len(CHANGES) + len(HARMLESS))]
    before = Job(rng)
    after = before.changed((CHANGES | HARMLESS)[name], rng)
    print(f"BATCHLOOM_SEEDS={seed} changes {name} of {before}")
    # A row that the first batches and their checks do not need, so that most runs have stored something by then.
    middling = sorted(before.rows, key=lambda row: len(row["input_ids"]))[len(before.rows) // 3]["n"]
    assert all("stopped" in error for error in draws.run_on(before.ranks, evaluate, before, tmp_path, middling))

    stored = contents(tmp_path)
    errors = draws.run_on(after.ranks, evaluate, after, tmp_path)
    if any(errors):
        assert name not in HARMLESS, errors[0]
        assert all("another evaluation" in str(error) for error in errors), errors
        assert contents(tmp_path) == stored
        assert not any(draws.run_on(before.ranks, evaluate, before, tmp_path))
        after = before
    results, logits = bl.Results.open(tmp_path), after.logits_alone()
    assert (sorted(results.names), results.padded("n").tolist()) == (
        sorted(after.keep),
        [row["n"] for row in after.rows],
    )
    assert_close(results.padded("logits"), logits)
    assert results.padded("is_high").tolist() == (logits[:, 0] > after.threshold).tolist()
    loss = functional.cross_entropy(logits, torch.tensor([row["labels"] for row in after.rows]))
    assert results.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)


LOADER_CHANGES = DATA_CHANGES | {
    "nothing": HARMLESS["nothing"],
    "the budget": HARMLESS["the budget"],
    "the seed": setting("seed", lambda job, _: job.seed + 1),
    "the window": setting("window", lambda *_: 5),
}


def make_loader(job):
    return bl.loader(job.data(), shuffle=job.shuffle, seed=job.seed, window=job.window, **job.budget)


def rows_in(batches):
    return [(row["n"], row["input_ids"], row["labels"]) for batch in batches for row in plain(batch.rows())]


@pytest.mark.parametrize("seed", seeds())
def test_a_loaders_state_is_refused_or_right_after_any_change(seed):
    rng = random.Random(seed)
    name, before = list(LOADER_CHANGES)[seed % len(LOADER_CHANGES)], Job(rng)
    # A state speaks of every row of stored data and of a stream's first window. Elsewhere it takes samples.
    before.source = "list" if before.source == "tensors" else before.source
    before.window = None if before.source.startswith("stream") and name in DATA_CHANGES else before.window
    after = before.changed(LOADER_CHANGES[name], rng)
    print(f"BATCHLOOM_SEEDS={seed} changes {name} of {before}")
    first, second = make_loader(before), make_loader(after)
    rows = rows_in(itertools.islice(first, rng.randint(1, 4)))
    try:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        rows += rows_in(second)
    except bl.BatchError:
        assert name != "nothing"
    else:
        assert sorted(rows) == sorted((row["n"], row["input_ids"], row["labels"]) for row in after.rows)
