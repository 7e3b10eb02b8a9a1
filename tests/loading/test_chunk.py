import itertools

import datasets
import pyarrow as pa
import pytest

import batchloom as bl
from batchloom.loading import chunk as module
from tests.support import random_lengths, token_rows

ROWS = token_rows(
    [0, 0, 0, *random_lengths(30), 0, 90],
    attention_mask=lambda _, n: [1] * n,
    w=lambda rng, n: [rng.random() for _ in range(n)],
)


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_ROWS", 3)
    monkeypatch.setattr(module, "_STREAM_BLOCK_ROWS", 3)


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        pa.Table.from_pylist,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1)),
    ],
)
@pytest.mark.parametrize("size", [1, 16, 10**4])
@pytest.mark.parametrize("remainder", ["keep", "drop"])
def test_blocks_are_the_joined_documents(form, size, remainder):
    joined = {name: [value for row in ROWS for value in row[name]] for name in ROWS[0]}
    total = len(joined["input_ids"])
    starts = range(0, total if remainder == "keep" else total - total % size, size)
    data = form(ROWS)
    blocks = bl.chunk(data, size, remainder=remainder)
    assert form is iter or type(blocks) is type(data)
    found = blocks.to_pylist() if isinstance(blocks, pa.Table) else list(blocks)
    assert found == [{name: values[start : start + size] for name, values in joined.items()} for start in starts]


def test_an_endless_stream_is_chunked_as_it_is_read():
    blocks = bl.chunk(({"input_ids": [n, n]} for n in itertools.count()), 3)
    assert next(iter(bl.loader(blocks, batch_size=2, window=2)))["input_ids"].tolist() == [[0, 0, 1], [1, 2, 2]]


def test_fields_that_are_not_per_token_are_left_out_aloud():
    with pytest.warns(bl.BatchWarning, match=r"\['text', 'label'\]"):
        assert bl.chunk([{"input_ids": [5, 6, 7], "text": "a", "label": 1}], 2) == [
            {"input_ids": [5, 6]},
            {"input_ids": [7]},
        ]


@pytest.mark.parametrize(
    ("change", "field"), [({"w": [0.5] * 99}, "w"), ({"w": None}, "w"), ({"input_ids": None}, "input_ids")]
)
def test_a_row_that_would_shift_the_later_ones_is_named(change, field):
    with pytest.raises(bl.BatchError) as caught:
        bl.chunk([*ROWS[:10], {**ROWS[10], **change}, *ROWS[11:]], 8)
    assert (caught.value.field, caught.value.row) == (field, 10)
