import contextlib
import math
import random
from dataclasses import astuple

import numpy as np
import pyarrow as pa
import pytest
import torch

import batchloom as bl
from batchloom.batching.collator import PreparedTable
from batchloom.batching.fast_path import NotPlainError, PlainRows, read_plain
from batchloom.core.tree import walk
from tests.support import a_class, a_target, plain, random_nested_rows, tags, token_rows

SEEDS = range(300)


def collator_for(seed, optional):
    return bl.Collator(
        fields=dict.fromkeys(optional, bl.Field(optional=True)),
        padding_side=["right", "left"][seed % 2],
        multiple_of=[None, None, 4][seed % 3],
    )


def test_rows_undoes_collating():
    for seed in SEEDS:
        rows, optional = random_nested_rows(seed)
        assert collator_for(seed, optional)(rows).rows() == rows, seed


def test_lists_and_arrow_agree_however_the_table_is_sliced_and_chunked():
    for seed in SEEDS:
        rows, optional = random_nested_rows(seed)
        collator, whole = collator_for(seed, optional), pa.Table.from_pylist(rows * 3)
        cut = random.Random(seed).randint(0, len(rows))
        table = pa.concat_tables([whole.slice(len(rows), cut), whole.slice(cut, len(rows) - cut)])
        ours, theirs = collator(rows), collator(table)
        torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0, msg=str(seed))
        assert ours.meta == theirs.meta, seed


def test_select_is_those_rows():
    for seed in SEEDS:
        rows, optional = random_nested_rows(seed)
        chosen = random.Random(seed).choices(range(len(rows)), k=3)
        assert collator_for(seed, optional)(rows).select(chosen).rows() == [rows[index] for index in chosen], seed


def test_every_value_is_where_naive_padding_puts_it():
    def leaves(value, place=()):
        if isinstance(value, list):
            return [leaf for index, item in enumerate(value) for leaf in leaves(item, (*place, index))]
        return [] if value is None else [(place, value)]

    for seed in SEEDS:
        rows, optional = random_nested_rows(seed)
        batch = bl.collate(rows, fields=dict.fromkeys(optional, bl.Field(optional=True)))
        for path, tensor in walk(batch) if batch else ():
            values, expected = rows, np.zeros(tensor.shape)
            for key in path:
                values = [value[key] for value in values]
            for place, value in leaves(values):
                expected[place] = value
            assert tensor.tolist() == expected.tolist(), seed


@pytest.mark.parametrize(
    "array",
    [
        pa.array([[1, 2], [3, 4]], pa.list_(pa.int8())),
        pa.array([[1, 2], [3, 4]], pa.large_list(pa.uint32())),
        pa.array([[9, 9], [1, 2], [3, 4]], pa.list_(pa.int32(), 2)).slice(1),
        pa.array([[1, 2], [3, 4]], pa.list_view(pa.int32())),
        pa.array([[1], [3]], pa.list_(pa.int64())).take([1, 0]),
        pa.array([7, 7, 8]).dictionary_encode(),
        pa.array(["a", "a", "b"]).dictionary_encode(),
        pa.array([[0.5], [1.5, 2.5]], pa.list_(pa.float32())),
        pa.array([[{"role": "user"}], []]),
    ],
    ids=lambda array: str(array.type),
)
def test_arrow_types_collate_as_their_python_values(array):
    table = pa.table({"x": array})
    ours, theirs = bl.collate(table), bl.collate(table.to_pylist())
    torch.testing.assert_close(dict(ours), dict(theirs))
    assert ours.meta == theirs.meta


def test_an_arrow_tensor_column_keeps_its_shape():
    values = np.arange(12.0).reshape(2, 3, 2)
    assert plain(bl.collate(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}))) == {
        "x": values.tolist()
    }


def nearly_plain(seed):
    """Rows and a collator that the fast path takes more often than not."""
    rng = random.Random(seed)
    makers = {
        "attention_mask": rng.choice([lambda rng, n: [1] * n, lambda rng, n: [rng.randrange(2) for _ in range(n)]]),
        rng.choice(["labels", "label"]): rng.choice([a_class, a_target, tags, lambda rng, _: rng.random()]),
        "special_tokens_mask": lambda rng, n: [1] * n,
        "decoder_input_ids": rng.choice([a_target, lambda rng, n: [7] * n]),
        "weights": lambda rng, n: [rng.choice([1, -0.5, math.inf]) for _ in range(n)],
        "large": lambda rng, n: [rng.choice([0, 255, 256, 2**32, -1]) for _ in range(n)],
        "vector": lambda rng, _: [0.5, 0.25],
        "flag": lambda rng, _: rng.random() < 0.5,
        "flags": lambda rng, n: [True] * n,
        "text": lambda rng, n: "a" * n,
        "words": lambda rng, n: ["a"] * n,
    }
    chosen = dict(rng.sample(list(makers.items()), rng.randint(0, 4)))
    rows = token_rows([3, 2, *(rng.randint(0, 6) for _ in range(8))], seed, **chosen)
    collator = bl.Collator(
        pad_id=rng.choice([0, 300]),
        padding_side=rng.choice(["left", "right", "right"]),
        multiple_of=rng.choice([None, None, 4]),
        fields=rng.choice([{}, {}, {"weights": bl.Field(meta=True), "attention_mask": bl.Field(meta=True)}]),
        objective=bl.Seq2Seq() if chosen.get("labels") in (a_target, tags) and rng.random() < 0.5 else None,
    )
    return rng, rows, collator


def assert_same_batch(found, expected, seed):
    def described(batch):
        placed = [(path, *map(plain, astuple(placement))) for path, placement in batch.known_placements.items()]
        return list(batch), placed, batch.meta, batch.num_rows

    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0, msg=str(seed))
    assert described(found) == described(expected), seed


def test_the_fast_path_gives_the_general_paths_batch():
    took_it = 0
    for seed in SEEDS:
        _, rows, collator = nearly_plain(seed)
        for given in (rows, pa.Table.from_pylist(rows).slice(1)):
            with contextlib.suppress(NotPlainError):
                batch = PlainRows(read_plain(given, collator.fields), collator).batch()
                assert_same_batch(batch, collator.pad_in_general(given), seed)
                took_it += 1
    assert took_it > len(SEEDS)


def test_a_loaders_batches_from_a_plain_table_are_the_collators():
    prepared = 0
    for seed in SEEDS:
        rng, rows, collator = nearly_plain(seed)
        table = pa.Table.from_pylist(rows)
        table = table.set_column(0, "input_ids", table["input_ids"].cast(pa.list_(pa.int8()))).slice(seed % 2)
        with contextlib.suppress(NotPlainError):
            prepared += bool(PreparedTable(collator, table.to_batches()[0]))
        loader = bl.loader(table, collator, batch_size=rng.randint(1, 4), shuffle=True)
        for batch in loader:
            assert_same_batch(batch, loader.collator.pad_in_general(table.take(batch.row_ids)), seed)
    assert prepared > len(SEEDS) / 2
