"""What a budget counts, and that batches and windows keep to theirs."""

import random
import weakref

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import batchloom as bl
from batchloom.loading import plan
from batchloom.running.inputs import recording
from tests.support import random_lengths, token_rows


def sizes_of(batches):
    return [batch.num_rows for batch in batches]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist, iter])
@pytest.mark.parametrize(("length", "rows_a_batch"), [(6, 3), (1.9, 10), (0.5, 38)])
def test_given_lengths_count_by_their_value(form, length, rows_a_batch):
    rows = [{"x": 1, "length": length}] * (2 * rows_a_batch)
    for lengths in ("length", lambda row: row["length"], [length] * len(rows)):
        assert sizes_of(bl.loader(form(rows), max_tokens=19, lengths=lengths)) == [rows_a_batch] * 2


@pytest.mark.parametrize("value", ["seven..", ["a"] * 7])
def test_a_column_of_text_or_words_counts_its_characters_or_words(value):
    assert sizes_of(bl.loader([{"x": 1, "text": value}] * 4, max_tokens=14, lengths="text")) == [2, 2]


@pytest.mark.parametrize("bad", [None, -1, float("nan")])
def test_a_length_that_is_none_names_its_row(bad):
    rows = [{"n": 2}, {"n": 3}, {"n": bad}]
    for lengths in ("n", lambda row: row["n"], [2, 3, bad]):
        with pytest.raises(bl.BatchError, match="must give a number") as caught:
            list(bl.loader(rows, max_tokens=9, lengths=lengths))
        assert caught.value.row == 2


@pytest.mark.parametrize("options", [{}, {"objective": bl.Seq2Seq(), "max_length": 20, "overflow": "truncate"}])
def test_whispers_features_count_their_frames(options):
    rows = [{"input_features": np.zeros((80, 3000), np.float32), "labels": [5, 6]}] * 4
    assert sizes_of(bl.loader(rows, bl.Collator(**options), max_tokens=6000)) == [2, 2]


@pytest.mark.parametrize("shape", [lambda frames: (8, frames), lambda frames: (frames, 500)])
def test_the_axis_that_differs_is_the_one_that_counts(shape):
    rows = [{"x": torch.zeros(shape(frames))} for frames in (100, 50, 99, 49, 48, 47)]
    assert list(bl.loader(rows, len, max_tokens=200)) == [2, 4]


def pairs(rows):
    """Two sequences a row, each after the prompt. It edits its rows, as some collators do."""
    prompts = [row.pop("prompt") for row in rows]
    both = [prompt + row[name] for name in ("chosen", "rejected") for prompt, row in zip(prompts, rows, strict=True)]
    return {"input_ids": pad_sequence(list(map(torch.tensor, both)), batch_first=True)}


def tokenising(rows):
    return {"input_ids": pad_sequence([torch.tensor(list(row["text"].encode())) for row in rows], batch_first=True)}


def with_an_end(rows):
    return {"input_ids": pad_sequence([torch.tensor([*row["input_ids"], 2]) for row in rows], batch_first=True)}


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist, iter])
@pytest.mark.parametrize(
    ("collator", "make", "sequences"),
    [
        (pairs, lambda n: {"prompt": [5] * n, "chosen": [6] * (n % 7), "rejected": [7] * 4}, 2),
        (tokenising, lambda n: {"text": "a" * n}, 1),
        (with_an_end, lambda n: {"input_ids": [5] * n}, 1),
    ],
)
def test_the_budget_counts_what_the_collator_makes(form, collator, make, sequences):
    batches = [b["input_ids"] for b in bl.loader(form(list(map(make, random_lengths(60)))), collator, max_tokens=80)]
    assert 70 < max(ids.numel() for ids in batches) <= 80
    assert sum(map(len, batches)) == 60 * sequences


class Cropped:
    """Each read gives the row another length."""

    def __init__(self, length):
        self.random, self.length = random.Random(0), length

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return {"input_ids": [5] * self.length(self.random, index)}


def anywhere(rng, _):
    return rng.randint(1, 100)


@pytest.mark.parametrize(("length", "most_batches"), [(anywhere, 100), (lambda rng, n: n // 2 + rng.randint(1, 4), 60)])
def test_rows_whose_length_is_random_stay_within_the_budget(length, most_batches):
    loader = bl.loader(Cropped(length), max_tokens=256, shuffle=True)
    for epoch in range(2):
        loader.set_epoch(epoch)
        batches = list(loader)
        assert max(batch["input_ids"].numel() for batch in batches) <= 256
        assert sorted(row for batch in batches for row in batch.row_ids) == list(range(200))
        assert len(batches) == len(loader) <= most_batches


@pytest.mark.parametrize(("collator", "name"), [(None, "input_ids"), (with_an_end, "input_ids"), (None, "audio")])
def test_a_loader_says_so_once_if_rows_outgrow_its_plan(collator, name):
    rows = [{name: [5] * 4} for _ in range(40)]
    loader = bl.loader(rows, collator, max_tokens=20)
    list(loader)
    for row in rows:
        row[name] *= 3
    with pytest.warns(bl.BatchWarning, match="but max_tokens is 20") as caught:
        list(loader)
    assert len(caught) == 1


def test_an_evaluation_splits_a_batch_whose_rows_outgrew_the_plan():
    seen, growing = [], Cropped(lambda rng, index: 5 + index % 3 if not seen else rng.randint(5, 100))

    def step(_, batch):
        seen.append(batch["input_ids"].numel())
        return {"length": batch["attention_mask"].sum(1)}

    options = {"keep": ["length", "input_ids"], "axes": {"length": ("row",)}, "check": False}
    results = bl.evaluate(None, growing, step=step, max_tokens=256, **options)
    assert max(seen) <= 256
    assert [int(row["length"]) for row in results] == [len(row["input_ids"]) for row in results]
    assert len(results) == 200


class Pictures:
    """A stream that counts how many of its pictures, of 12 KiB each, are alive at once."""

    def __init__(self):
        self.alive = self.most = 0

    def __iter__(self):
        for index in range(300):
            picture = np.full((3, 32, 32), index, np.float32)
            weakref.finalize(picture, self.forget)
            self.alive += 1
            self.most = max(self.most, self.alive)
            yield {"picture": picture}

    def forget(self):
        self.alive -= 1


@pytest.fixture
def windows_of_20_pictures(monkeypatch):
    for module in (plan, recording):
        monkeypatch.setattr(module, "WINDOW_BYTES", 20 * 12288)


@pytest.mark.usefixtures("windows_of_20_pictures")
def test_a_streams_windows_are_bounded_in_bytes():
    def step(_, batch):
        return {"mean": batch["picture"].mean((1, 2, 3))}

    pictures = Pictures()
    assert sizes_of(bl.loader(pictures, batch_size=8, shuffle=True)) == [8] * 37 + [4]
    for run in (bl.predict, bl.evaluate):
        assert [row["mean"] for row in run(None, pictures, step=step, keep=["mean"], batch_size=8)] == [*range(300)]
    assert pictures.most < 80


@pytest.mark.usefixtures("windows_of_20_pictures")
@pytest.mark.parametrize("is_limited", [True, False])
def test_a_state_resumes_with_the_windows_that_it_was_saved_with(is_limited):
    first = bl.loader(Pictures(), batch_size=8, shuffle=True, window=None if is_limited else 1024)
    whole, state = [batch.row_ids for batch in first], {**first.state_dict(), "batches_done": 5}
    if not is_limited:  # As the first release saved it.
        del state["plan"]["window_bytes"]
        state["version"] = 1
    second = bl.loader(Pictures(), batch_size=8, shuffle=True)
    second.load_state_dict(state)
    assert [batch.row_ids for batch in second] == whole[5:]


def test_measuring_draws_none_of_the_users_random_numbers():
    def noisy(rows):
        random.random()
        return with_an_end(rows)

    before = random.getstate()
    assert len(bl.loader(token_rows([3] * 8), noisy, max_tokens=16)) == 2
    assert random.getstate() == before
