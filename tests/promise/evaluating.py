"""A drawn `evaluate` or `predict`, perhaps stopped and resumed, beside each row run alone."""

import contextlib
import copy
import math
import random
import re
import tempfile
import traceback
import warnings

import numpy as np
import torch
import torchmetrics
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import batchloom as bl
from tests.promise import draws
from tests.promise.language_tasks import LANGUAGE_TASKS
from tests.promise.tasks import choose, classify, embed, join, model_of, pool, tag, tag_in_windows

TASKS = [classify, classify, tag, tag_in_windows, embed, choose, *LANGUAGE_TASKS, pool, pool, join]
# Notices of what the draw asked for. Any other, such as that batching changes an output, fails the draw.
EXPECTED = "the fields .* were left out|truncated |log_prob is NaN"


class Evaluation:
    """All of it follows from the seed, so each rank draws the same one for itself."""

    kinds, notices = TASKS, EXPECTED

    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        kind = rng.choice(self.kinds)
        task = self.task = kind(rng)
        self.call = rng.choice(["evaluate"] * 3 + ["evaluate to disk"] * 2 + ["predict"])
        self.extras = rng.sample(list(draws.EXTRAS), rng.choice([0, 0, 1, 2, 3]))
        number = draws.draw_row_count(rng, task.most_rows)
        self.rows = draws.draw_rows(rng, number, task.lengths, task.fields, self.extras)
        self.max_length = rng.choice([None] * 5 + [rng.randint(2, 9)] * task.truncates)
        offered = [*task.outputs, *["loss", "loss_weight"] * task.has_loss, "input_ids", *self.extras]
        self.keep = ["n", *(name for name in offered if rng.random() < (0.6 if number < 500 else 0.2))]
        scores = task.classes and self.call != "predict"
        self.metrics = rng.sample(["accuracy", "hits"], rng.randint(0, 2)) if scores else []
        self.source = draws.draw_source(rng, number)
        stops = rng.choice([0, 1, 1, 2]) if self.call == "evaluate to disk" else 0
        self.attempts = [self._attempt(rng, stops=attempt < stops) for attempt in range(stops + 1)]
        self.in_parts = self.attempts[0]["ranks"] > 1 and rng.random() < 0.3
        for attempt in self.attempts if self.in_parts else ():
            attempt["ranks"] = self.attempts[0]["ranks"]
        self.told = {"task": kind.__name__, "model": task.model, "options": task.options, "rows": number}

    def _attempt(self, rng, stops):
        """What may change between a run and its resumption."""
        ranks = draws.draw_ranks(rng)
        # transformers finds a headless model's hidden states by its class name, which FSDP changes.
        wrappers = ["ddp", "ddp" if "pooler_output" in self.task.outputs else "fsdp"]
        return {
            "budget": rng.choice([{}, *[draws.draw_budget(rng, len(self.rows))] * 6]),
            "collator": {
                "pack": self.task.packs and rng.random() < 0.5,
                "padding_side": rng.choice(["left", "right"]),
                "multiple_of": rng.choice([None, None, None, 4, 8]),
            },
            "workers": draws.draw_workers(rng),
            "ranks": ranks,
            "wrapper": rng.choice([None] * 8 + wrappers) if ranks > 1 else None,
            "stop": {"rank": rng.randrange(ranks), "after calls": rng.randrange(1, 9)} if stops else None,
        }

    def __repr__(self):
        shown = ("call", "extras", "max_length", "keep", "metrics", "source", "in_parts", "attempts")
        return repr(self.told | {name: getattr(self, name) for name in shown})

    def model(self):
        return model_of(*self.task.model)

    def data(self):
        return self.rows

    def collator(self, attempt):
        return bl.Collator(**self.task.collator, **attempt["collator"], max_length=self.max_length, overflow="truncate")

    def check(self):
        with tempfile.TemporaryDirectory() as folder:
            for index, attempt in enumerate(self.attempts):
                outcomes = draws.run_on(attempt["ranks"], _run, type(self), self.seed, index, f"{folder}/out")
                for outcome in outcomes:
                    assert not outcome.get("error"), outcome["error"]
                    assert [notice for notice in outcome["notices"] if not re.match(self.notices, notice)] == []
                assert len({"rows" in outcome for outcome in outcomes}) == 1, "only some ranks stopped"
        expected = self._one_row_at_a_time()
        if self.call == "predict":
            for outcome in outcomes:
                ids = [row["row_id"] for row in outcome["rows"]]
                assert ids == sorted(ids)
            together = sorted((row for outcome in outcomes for row in outcome["rows"]), key=lambda row: row["row_id"])
            assert [row.pop("row_id") for row in together] == list(range(len(self.rows)))
            outcomes = [{"rows": together, "metrics": {}}]
        for outcome in outcomes:
            assert len(outcome["rows"]) == len(self.rows)
            for row, found, alone in zip(self.rows, outcome["rows"], expected, strict=True):
                _require_close(found, {name: row.get(name, alone.get(name)) for name in self.keep}, f"row {row['n']}")
            _require_close(outcome["metrics"], self._metrics_of(expected), "metrics")

    def _one_row_at_a_time(self):
        model, known, expected = self.model(), {}, []
        for row in self.rows:
            key = id(row["input_ids"])
            if key not in known:
                inputs = {name: row[name] for name in row if name not in ("n", *self.extras)}
                inputs |= {name: _cut(inputs[name], self.max_length) for name in self.task.per_token if name in inputs}
                found = known[key] = _arrays(self.task.reference(model, inputs, row["n"]))
                if self.task.has_loss:
                    total, weight = found["sum and weight"] = found["loss"]
                    found.update(loss=total / weight if weight else math.nan, loss_weight=weight)
                    # An empty sum would be the best score there is, so a row that has lost its targets has none.
                    is_causal = isinstance(self.task.collator.get("objective"), bl.CausalLM)
                    has_lost = len(inputs["input_ids"]) > 1 if is_causal else inputs["input_ids"] != row["input_ids"]
                    if not weight and has_lost:
                        found["log_prob"] = math.nan
            expected.append(known[key])
        return expected

    def _metrics_of(self, expected):
        if self.call == "predict" or not expected:
            return {}
        metrics = {"rows": len(expected)}
        total, weight = np.sum([row.get("sum and weight", (0, 0)) for row in expected], axis=0)
        if weight:
            metrics["loss"] = total / weight
            if "token_log_probs" in self.task.outputs:
                metrics["perplexity"] = math.exp(total / weight)
        if "is_right" in expected[0]:
            metrics["accuracy"] = np.mean([row["is_right"] for row in expected])
        right = np.concatenate([row["guesses"] == row["wanted"] for row in expected]) if self.metrics else []
        if len(right):
            metrics |= {
                name: right.mean() if name == "accuracy" else [right.sum(), len(right)] for name in self.metrics
            }
        return metrics


class Hits:
    """A metric object whose state ranks cannot add up, so that its inputs have to travel."""

    right = seen = 0

    def update(self, predictions, targets):
        self.right, self.seen = self.right + int((predictions.argmax(-1) == targets).sum()), self.seen + len(targets)

    def compute(self):
        return [self.right, self.seen]


def _run(rank, kind, seed, index, folder):
    """One attempt on one rank. A failure is returned, since raising it would cost the pool its processes."""
    draw, outcome = kind(seed), {}
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", bl.BatchWarning)
        try:
            outcome = _call(draw, draw.attempts[index], rank, folder)
        except (Exception, KeyboardInterrupt) as error:
            stopped = isinstance(error, KeyboardInterrupt) or "KeyboardInterrupt" in str(error)
            if not (stopped and draw.attempts[index]["stop"]):
                outcome = {"error": traceback.format_exc()}
    return outcome | {"notices": [str(notice.message) for notice in notices if notice.category is bl.BatchWarning]}


def _call(draw, attempt, rank, folder):
    task, model, collator = draw.task, _wrapped(draw.model(), attempt), draw.collator(attempt)
    rows = draw.data()[rank :: attempt["ranks"]] if draw.in_parts else draw.data()
    data = draws.SOURCES[draw.source](rows) if rows or not draw.in_parts else []
    options = {**task.options, **attempt["budget"], "keep": draw.keep, "num_workers": attempt["workers"]}
    options |= {"sharded": True} if draw.in_parts else {}
    if draw.call == "predict":
        return {"rows": [_arrays(row) for row in bl.predict(model, data, collator, **options)]}
    metrics = {name: Hits() if name == "hits" else _accuracy(task.classes) for name in draw.metrics} | {"rows": len}
    with _stopping(model, attempt["stop"], rank):
        out = folder if draw.call == "evaluate to disk" else None
        results = bl.evaluate(model, data, collator, metrics=metrics, out=out, **options)
    return {"rows": [_arrays(row) for row in results], "metrics": dict(results.metrics)}


def _accuracy(classes):
    return torchmetrics.Accuracy("multiclass", num_classes=classes)


def _wrapped(model, attempt):
    if attempt["wrapper"] == "ddp":
        return torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    if attempt["wrapper"] == "fsdp":
        model, mesh = copy.deepcopy(model), init_device_mesh("cpu", (attempt["ranks"],))
        for block in [part for part in model.modules() if type(part).__name__.endswith(("Block", "Layer"))][::-1]:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    return model


def _stopping(model, stop, rank):
    """Ctrl-C in the middle of a step."""
    if stop is None or stop["rank"] != rank:
        return contextlib.nullcontext()
    calls = iter(range(stop["after calls"]))

    def count(*_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    return getattr(model, "module", model).register_forward_pre_hook(count)


def _cut(ids, max_length):
    return [part[:max_length] for part in ids] if ids and isinstance(ids[0], list) else ids[:max_length]


def _arrays(value):
    if isinstance(value, dict):
        return {key: _arrays(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_arrays(item) for item in value]
    return value.numpy() if torch.is_tensor(value) else value


def _require_close(found, expected, where):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for name in expected:
            _require_close(found[name], expected[name], f"{where}, {name}")
    elif isinstance(expected, list) and expected and isinstance(expected[0], (list, np.ndarray)):
        assert len(found) == len(expected), where
        for index, part in enumerate(expected):
            _require_close(found[index], part, f"{where}[{index}]")
    elif isinstance(expected, (str, int)):
        assert found == expected, where
    else:
        found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
        assert found.shape == expected.shape, where
        close = (np.abs(found - expected) <= 1e-4 * (1 + np.abs(expected))) | (np.isnan(found) & np.isnan(expected))
        assert close.all(), f"{where}: {found} is not {expected}"
