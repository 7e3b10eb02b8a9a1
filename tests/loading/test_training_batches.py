"""Families that stay together, `drop_last`, and the number of shapes."""

import json
import random

import datasets
import pytest

import batchloom as bl
from tests.loading.test_loader import Replayable
from tests.support import choice_rows, family_rows, random_lengths, token_rows

SHARED = bl.Collator(pack=True, share=True)


def ids_of(batches):
    return [batch.row_ids for batch in batches]


def distinct_prefixes(rows):
    sequences = [ids for row in rows for ids in (row["input_ids"] if "choices" in row else [row["input_ids"]])]
    return len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})


def groups(number, size, seed=0):
    """Shuffled rows: `size` completions of each prompt, all after one system prompt. `group` numbers the prompt."""
    system, rng = token_rows([10], 99)[0]["input_ids"], random.Random(seed)
    prompts = [[5 + group, *row["input_ids"]] for group, row in enumerate(token_rows([19] * number, seed))]
    rows = [
        {"input_ids": [*system, *prompt, 5 + n, *[6] * rng.randrange(3)], "group": group}
        for group, prompt in enumerate(prompts)
        for n in range(size)
    ]
    return rng.sample(rows, len(rows))


@pytest.mark.parametrize("seed", range(24))
def test_every_row_comes_once_within_the_budget_of_computed_tokens(seed):
    rng = random.Random(seed)
    rows = choice_rows(30, rng.choice([0, 3, 12]), seed) if seed % 2 else family_rows(50, seed)
    share, most, size = seed % 6 != 1, rng.choice([32, 64, 160]), rng.choice([None, None, 3])
    objective = bl.Choices() if seed % 2 else bl.CausalLM()
    collator = bl.Collator(objective=objective, pack=True, share=share, multiple_of=rng.choice([None, 8]))
    source, window = rng.choice([list, datasets.Dataset.from_list, Replayable]), rng.choice([None, 16])
    loader = bl.loader(source(rows), collator, max_tokens=most, batch_size=size, shuffle=True, window=window)
    for epoch in range(2):
        loader.set_epoch(epoch)
        batches = list(loader)
        assert sorted(row for own in ids_of(batches) for row in own) == list(range(len(rows)))
        assert source is Replayable or len(batches) == len(loader)
        for batch in batches:
            own, width = [rows[row] for row in batch.row_ids], batch["input_ids"].shape[1]
            assert len(own) <= (size or len(rows))
            assert width <= most or len(own) == 1
            assert not share or 0 <= width - distinct_prefixes(own) < (collator.multiple_of or 1)
            assert [row["input_ids"] for row in batch.rows()] == [row["input_ids"] for row in own]


@pytest.mark.parametrize("source", [list, datasets.Dataset.from_list, Replayable])
def test_a_family_stays_together_and_meets_others_in_each_epoch(source):
    rows, epochs = groups(24, 8), []
    loader = bl.loader(source(rows), SHARED, max_tokens=128, shuffle=True)
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([frozenset(batch["group"].tolist()) for batch in loader])
        assert sum(map(len, epochs[-1])) == 24
    assert len(epochs[0]) == len(epochs[1]) <= 9  # Unshared, they take 48.
    assert set(epochs[0]) != set(epochs[1])


def test_a_family_past_the_budget_is_cut_into_few_batches():
    batches = list(bl.loader(groups(1, 40), SHARED, max_tokens=64))
    assert len(batches) == 3
    assert max(batch["input_ids"].numel() for batch in batches) <= 64


def test_ranks_take_whole_families_in_equal_steps(monkeypatch):
    rows, found = groups(14, 4), []
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        found.append(list(bl.loader(rows, SHARED, max_tokens=128, shuffle=True, shard=True)))
    assert len(set(map(len, found))) == 1
    assert sorted(row for own in found for batch in own for row in batch.row_ids) == list(range(len(rows)))
    assert sum(len(batch["group"].unique()) for own in found for batch in own) == 14


def test_shared_batches_resume_and_come_through_workers():
    rows, options = groups(12, 4), {"max_tokens": 64, "shuffle": True}
    whole, broken = list(bl.loader(rows, SHARED, **options)), bl.loader(rows, SHARED, **options)
    for _ in zip(range(3), broken, strict=False):
        state = json.loads(json.dumps(broken.state_dict()))
    resumed = bl.loader(rows, SHARED, num_workers=1, **options)
    resumed.load_state_dict(state)
    assert [batch.rows() for batch in resumed] == [batch.rows() for batch in whole[3:]]
    with pytest.raises(bl.BatchError, match="share was True"):
        bl.loader(rows, bl.Collator(pack=True), **options).load_state_dict(state)
    with pytest.raises(bl.BatchError, match="Leave out lengths="):
        bl.loader(rows, SHARED, lengths="input_ids", **options)


@pytest.mark.parametrize(("side", "widths"), [("right", [50]), ("left", [31] * 6)])
def test_truncated_rows_are_budgeted_as_they_are_cut(side, widths):
    rows = [{"input_ids": [*row["input_ids"][:30], *[7] * (n % 6), 8 + n]} for n, row in enumerate(groups(1, 12))]
    rows = groups(2, 8) if side == "right" else rows
    collator = bl.Collator(pack=True, share=True, max_length=30, truncation_side=side)
    with pytest.warns(bl.BatchWarning, match="truncated"):
        found = [batch["input_ids"].numel() for batch in bl.loader(rows, collator, max_tokens=50)]
    assert found == widths


@pytest.mark.parametrize("collator", [bl.Collator(), SHARED], ids=["padded", "shared"])
@pytest.mark.parametrize("source", [list, Replayable])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "sort": True, "window": 10}])
def test_drop_last_gives_full_batches_only(options, source, collator):
    loader = bl.loader(source(family_rows(27)), collator, batch_size=4, drop_last=True, **options)
    found = ids_of(loader)
    assert list(map(len, found)) == [4] * 6
    assert len({row for own in found for row in own}) == 24
    assert source is Replayable or len(loader) == 6
    if not options and collator is not SHARED:
        assert found == [list(range(start, start + 4)) for start in range(0, 24, 4)]


def test_drop_last_drops_other_rows_in_each_epoch_and_none_of_a_token_budget():
    rows, dropped = token_rows(range(1, 28)), set()
    loader = bl.loader(rows, batch_size=4, drop_last=True, shuffle=True, sort=True)
    for epoch in range(4):
        loader.set_epoch(epoch)
        dropped |= set(range(27)).difference(*ids_of(loader))
    assert len(dropped) > 6
    assert sum(map(len, ids_of(bl.loader(rows, max_tokens=64, batch_size=4, drop_last=True)))) == 27
    assert not list(bl.loader(rows[:3], batch_size=4, drop_last=True))
    with pytest.raises(bl.BatchError, match="drop_last was True"):
        bl.loader(rows, batch_size=4, shuffle=True, sort=True).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("source", [list, Replayable])
def test_with_drop_last_ranks_get_neither_cut_batches_nor_fillers(source, monkeypatch):
    found = []
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        loader = bl.loader(source(token_rows([3] * 35)), batch_size=4, drop_last=True, shard=True, window=8)
        found.append(ids_of(loader))
        assert source is Replayable or len(loader) == 2
    assert [list(map(len, own)) for own in found] == [[4, 4]] * 3
    assert sorted(row for own in found for batch in own for row in batch) == list(range(24))


def test_the_number_of_shapes_is_bounded():
    def shapes(collator, **budget):
        return {batch["input_ids"].shape for batch in bl.loader(rows, collator, shuffle=True, **budget)}

    rows = token_rows(random_lengths(600, 64))
    assert len(shapes(bl.Collator(), max_tokens=256)) > 40
    assert len(shapes(bl.Collator(multiple_of=16), max_tokens=256)) <= 64 // 16 + 1
    assert len(shapes(bl.Collator(multiple_of=16), batch_size=7, drop_last=True, sort=True)) == 64 // 16
    for share in (False, True):
        assert shapes(bl.Collator(pack=True, share=share, multiple_of=256), max_tokens=256) == {(1, 256)}
