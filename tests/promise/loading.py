"""A drawn epoch of a loader, perhaps shared among ranks and resumed from its state, beside rows padded by hand."""

import json
import random
import traceback
import warnings
from itertools import islice

import batchloom as bl
from tests.promise import draws
from tests.support import a_class, a_target, plain, tags

IGNORE, PAD = -100, 4
_LABELS = {"classes": a_class, "tags": tags, "targets": a_target, "next tokens": None}


class Epoch:
    """All of it follows from the seed, so each rank draws the same one for itself."""

    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.labels = rng.choice(list(_LABELS))
        self.extras = rng.sample(list(draws.EXTRAS), rng.choice([0, 0, 0, 1, 2]))
        make, number = _LABELS[self.labels], draws.draw_row_count(rng, rng.choice([12] * 6 + [60] * 6 + [1500]))
        fields = (lambda rng, length: {"labels": make(rng, length)}) if make else (lambda rng, _: {})
        self.rows = draws.draw_rows(rng, number, (rng.randrange(2), 20), fields, self.extras)
        self.pack = self.labels == "next tokens" and rng.random() < 0.6
        self.left, self.multiple = rng.random() < 0.3, rng.choice([1, 1, 1, 4])
        self.max_length = rng.choice([None] * 4 + [rng.randint(2, 9)])
        self.source, self.ranks, self.epoch = draws.draw_source(rng, number), draws.draw_ranks(rng), rng.randrange(3)
        self.options = draws.draw_budget(rng, number) | {
            "shuffle": rng.random() < 0.6,
            "seed": rng.randrange(9),
            "sort": rng.choice([None, None, True, False]),
            "window": rng.choice([None, None, rng.randint(1, 9) * max(number // 25, 1)]),
        }
        self.stops = [{"after": rng.randrange(5), "workers": draws.draw_workers(rng)} for _ in range(rng.randrange(3))]

    def __repr__(self):
        return repr({name: len(value) if name == "rows" else value for name, value in vars(self).items()})

    def loader(self, workers=0):
        collator = bl.Collator(
            pad_id=PAD,
            objective={"targets": bl.Seq2Seq(), "next tokens": bl.CausalLM()}.get(self.labels),
            pack=self.pack,
            padding_side="left" if self.left else "right",
            multiple_of=self.multiple,
            max_length=self.max_length,
            overflow="truncate",
        )
        data = draws.SOURCES[self.source](self.rows)
        return bl.loader(data, collator, shard=self.ranks > 1, num_workers=workers, **self.options)

    def check(self):
        outcomes = draws.run_on(self.ranks, _run, self.seed)
        for outcome in outcomes:
            assert not outcome.get("error"), outcome["error"]
            assert outcome["resumed"] == outcome["unbroken"]
            assert outcome["length"] in (None, len(outcome["unbroken"]))
        assert len({len(outcome["unbroken"]) for outcome in outcomes}) == 1
        batches = [batch for outcome in outcomes for batch in outcome["unbroken"]]
        assert sorted(row for batch in batches for row in batch["row_ids"]) == list(range(len(self.rows)))
        for batch in batches:
            if batch["weight"]:
                self._check_batch(batch["tensors"], [self.rows[row] for row in batch["row_ids"]])
            else:
                assert set(_flat(batch["tensors"]["labels"])) <= {IGNORE}

    def _check_batch(self, tensors, rows):
        ids = [row["input_ids"][: self.max_length] for row in rows]
        expected = {"input_ids": self._laid_out(ids, PAD), "n": [row["n"] for row in rows]}
        if self.pack:
            places, longest = [place for own in ids for place in range(len(own))], max(1, *map(len, ids))
            padding = range(len(expected["input_ids"][0]) - len(places))
            expected["position_ids"] = [places + [place % longest for place in padding]]
        else:
            expected["attention_mask"] = self._laid_out([[1] * len(own) for own in ids], 0)
        if self.labels == "classes":
            expected["labels"] = [row["labels"] for row in rows]
        elif self.labels == "next tokens":
            labels = self._laid_out([[IGNORE, *own[1:]][: len(own)] for own in ids], IGNORE)
            # No output predicts the first position, so it may hold anything.
            expected["labels"] = [own[:1] + row[1:] for own, row in zip(tensors["labels"], labels, strict=True)]
        else:
            labels = [row["labels"][: self.max_length] for row in rows]
            expected["labels"] = self._laid_out(labels, IGNORE, may_go_left=self.labels == "tags")
        if "vector" in self.extras and any(len(row["input_ids"]) != 3 for row in self.rows):
            expected["vector"] = [row["vector"] for row in rows]
        assert {name: tensors[name] for name in expected} == expected
        assert len(rows) <= self.options.get("batch_size", len(rows))
        largest = max(len(list(_flat(expected[name]))) for name in ("input_ids", "labels"))
        assert len(rows) == 1 or largest <= self.options.get("max_tokens", largest)

    def _laid_out(self, sequences, fill, may_go_left=True):
        sequences = [list(_flat(sequences))] if self.pack else sequences
        width = -(-max(map(len, sequences)) // self.multiple) * self.multiple
        left = self.left and may_go_left and not self.pack
        return [[fill] * (width - len(own)) + own if left else own + [fill] * (width - len(own)) for own in sequences]


def _flat(values):
    for value in values:
        yield from _flat(value) if isinstance(value, list) else [value]


def _seen(batches):
    return [{"row_ids": batch.row_ids, "weight": batch.weight, "tensors": plain(batch)} for batch in batches]


def _run(_, seed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "truncated ")
        try:
            return _unbroken_and_resumed(Epoch(seed))
        except Exception:  # Raising it would cost the pool its processes.
            return {"error": traceback.format_exc()}


def _unbroken_and_resumed(draw):
    loader = draw.loader()
    loader.set_epoch(draw.epoch)
    state, resumed = loader.state_dict(), []
    length = None if draw.source.startswith("stream") else len(loader)
    unbroken = _seen(loader)
    for stop in [*draw.stops, {"after": None, "workers": 0}]:
        loader = draw.loader(stop["workers"])
        loader.load_state_dict(json.loads(json.dumps(state)))
        resumed += _seen(islice(loader, stop["after"]))
        state = loader.state_dict()
    return {"unbroken": unbroken, "resumed": resumed, "length": length}
