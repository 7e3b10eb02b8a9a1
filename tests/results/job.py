"""A small evaluation that tests interrupt. Its outputs are exact, so that runs can be compared with `==`."""

import time

import torch

import batchloom as bl
from tests.support import plain, random_lengths, tags, token_rows

ROWS = token_rows(random_lengths(600), labels=tags, name=lambda rng, _: str(rng.random()))
MAX_TOKENS = 100


class Agreement:
    """A metric that is not from torchmetrics, and whose state is a plain attribute."""

    def __init__(self):
        self.masses = []

    def update(self, predictions, targets):
        self.masses.append(predictions.gather(1, targets[:, None]).sum().item())

    def compute(self):
        return sum(self.masses)


class Step:
    """Notes the rows that it sees, and raises `error` once it has seen more than `limit`."""

    def __init__(self, limit=None, error=KeyboardInterrupt, pause=0.0):
        self.seen, self.plan = [], (limit, error, pause)

    def __call__(self, _, batch):
        limit, error, pause = self.plan
        if limit is not None and len(self.seen) >= limit:
            raise error
        self.seen += batch.row_ids
        time.sleep(pause)
        return {"logits": torch.stack([batch["input_ids"] % n for n in (3, 5, 7)], -1) / 4}


def evaluate(out=None, step=None, data=ROWS, model=None, **options):
    defaults = {"keep": ["logits", "name", "loss"], "metrics": {"agreement": Agreement()}, "max_tokens": MAX_TOKENS}
    fixed = {"axes": {"logits": ("row", "input_ids", None)}, "check": False}
    return bl.evaluate(model, data, out=out, step=step or Step(), **{**defaults, **fixed, **options})


def assert_ran(seen, rows, resumes=1):
    """Each of the rows ran. Besides them, each resume computes again one stored batch, or eight rows of several."""
    assert set(seen) >= set(rows)
    lengths = [len(row["input_ids"]) for row in ROWS]
    again = sum(lengths[row] for row in seen) - sum(lengths[row] for row in rows)
    assert again <= max(MAX_TOKENS, 8 * max(lengths)) * resumes


def outcome(results):
    return repr((results.metrics, plain(list(results))))
