"""`check` against the real collator and the real loader, on random data."""

import copy
import random
import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch

import batchloom as bl
from tests.support import a_target, random_lengths, random_nested_rows, token_rows

SEEDS = 25
COLLATORS = [
    {},
    {"max_length": 7},
    {"padding_side": "left", "multiple_of": 4},
    {"objective": bl.CausalLM()},
    {"pack": True},
    {"objective": bl.MaskedLM(mask_id=3, vocab_size=60)},
    {"fields": {"image": bl.Field(shape=(2, 3)), "score": bl.Field(dtype=torch.int8)}},
    {"fields": {"image": bl.Field(vary=(1,)), "score": bl.Field(optional=True)}},
    {"fields": {"image": bl.Field(optional=True, mask="seen"), "extra": bl.Field(meta=True)}},
]
ODD_VALUES = [
    None,
    "text",
    7,
    300,
    2**70,
    1e300,
    [],
    [[]],
    [1, None],
    [1, "a"],
    ["a"],
    [0, 1, 1],
    [1, [2]],
    [[1, 2], [3]],
    [[1, 2, 3], [4, 5, 6]],
    [[0.5, 1.5], [2.5]],
    [[0.5, 1.5]],
    [[0.5, 1.5, 2.5]],
    np.zeros((2, 4), np.float32),
    np.zeros(0),
    torch.zeros(2, 3),
    torch.zeros(2, 3, 1),
    {"inner": 1},
]


def damaged_rows(seed, number=24):
    rng = random.Random(seed)
    as_image = rng.choice([np.ndarray.tolist, np.asarray, torch.from_numpy])
    rows = token_rows(
        random_lengths(number, 8, seed),
        seed,
        attention_mask=lambda _, n: [1] * n,
        score=lambda rng, _: rng.randrange(9),
        image=lambda *_: as_image(np.full((2, 3), 0.5, np.float32)),
        extra=lambda *_: {"name": "a", "weight": 0.5},
    )
    for place in rng.sample(range(number), rng.randint(0, 5)):
        name = rng.choice([*rows[place], None])
        if name is None:
            rows[place] = rng.choice([None, [1, 2], {**rows[place], 5: 1}])
        elif rng.random() < 0.15:
            del rows[place][name]
        else:
            rows[place][name] = copy.deepcopy(rng.choice(ODD_VALUES))
    return rows


def loads(rows, collator, batch_size):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", bl.BatchWarning)
            list(bl.loader(rows, collator, batch_size=batch_size))
    except Exception:
        return False
    return True


def assert_agrees(rows, collator, data=None):
    """The rows without a fault load in any batches, and each of the others makes them fail."""
    report = bl.check(rows if data is None else data, collator)
    # The collator lets floats through as token ids, though no model would.
    unusable = {fault.row for fault in report.faults if "token ids are integers" in fault.problem}
    faulty = {fault.row for fault in report.faults}
    sound = [row for place, row in enumerate(rows) if place not in faulty]
    assert report.ok == (not faulty)
    assert all(loads(sound, collator, size) for size in (1, 5, len(rows))), report
    for place in faulty - unusable:
        together = [*sound, rows[place]]
        assert not loads(together, collator, len(together)) or not loads(together, collator, 1), (place, report)
    return faulty


@pytest.mark.parametrize("options", COLLATORS, ids=map(str, range(len(COLLATORS))))
def test_the_faults_are_the_rows_that_really_fail(options):
    found = [assert_agrees(damaged_rows(seed), bl.Collator(**options)) for seed in range(SEEDS)]
    assert sum(map(len, found)) > SEEDS


def test_rows_that_lie_in_different_blocks_are_compared():
    rows = [row for seed in (1, 1, 1) for row in damaged_rows(seed, 200)]
    rows[599]["score"], rows[300]["image"] = "7", np.zeros((2, 9))
    assert {300, 599} <= assert_agrees(rows, bl.Collator(), iter(rows))


@pytest.mark.parametrize("seed", range(40))
def test_nested_rows_get_one_verdict_as_lists_and_as_arrow(seed):
    rows, optional = random_nested_rows(seed)
    table = pa.Table.from_pylist(rows)
    lenient = bl.Collator(fields=dict.fromkeys(optional, bl.Field(optional=True)))
    assert bl.check(rows, lenient).ok
    assert bl.check(table, lenient).ok
    for data in (rows, table):
        assert bl.check(data).ok == loads(data, bl.Collator(), len(rows))
    assert [(f.field, f.row) for f in bl.check(rows).faults] == [(f.field, f.row) for f in bl.check(table).faults]


class Again:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def made_by_loader(data, collator, **options):
    batches = list(bl.loader(data, collator, **options))
    tokens = sum(np.size(ids) for batch in batches for row in batch.rows() for ids in row["input_ids"])
    return len(batches), sum(batch["input_ids"].numel() for batch in batches), tokens


@pytest.mark.filterwarnings("ignore:truncated")
@pytest.mark.parametrize("options", [{}, {"multiple_of": 8}, {"max_length": 30, "overflow": "truncate"}])
@pytest.mark.parametrize("form", ["list", "table", "rows", "tables", "window"])
def test_the_padding_is_what_the_loader_makes(form, options):
    rows = token_rows(random_lengths(1100, 50))
    table = pa.Table.from_pylist(rows)
    data = {"table": table, "rows": Again(rows), "tables": Again(table.to_batches(300))}.get(form, rows)
    window = 100 if form == "window" else None
    report = bl.check(data, bl.Collator(**options), batch_size=24, max_tokens=300, window=window)
    assert [(way.batches, way.positions, way.tokens) for way in report.padding] == [
        made_by_loader(data, bl.Collator(**options), batch_size=24, window=window),
        made_by_loader(data, bl.Collator(**options), max_tokens=300, window=window),
        made_by_loader(data, bl.Collator(pack=True, **options), max_tokens=300, window=window),
    ]


@pytest.mark.parametrize("kind", ["choices", "targets"])
def test_the_padding_of_rows_that_cannot_be_packed(kind):
    if kind == "choices":
        rng = random.Random(0)
        rows = [{"input_ids": [a_target(rng, 0) for _ in range(rng.randint(2, 4))]} for _ in range(90)]
        collator = bl.Collator()
    else:
        rows, collator = token_rows(random_lengths(90, 9), labels=a_target), bl.Collator(objective=bl.Seq2Seq())
    report = bl.check(rows, collator, batch_size=8, max_tokens=100)
    assert [(way.batches, way.positions, way.tokens) for way in report.padding] == [
        made_by_loader(rows, collator, batch_size=8),
        made_by_loader(rows, collator, max_tokens=100),
    ]
