import contextlib
import random

import numpy as np
import pyarrow as pa
import pytest
import torch

import batchloom as bl
from batchloom.batching.prepared import NotPlainError, PreparedTable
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


def test_a_loaders_batches_from_a_plain_table_are_the_collators():
    prepared = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        makers = {
            "attention_mask": lambda rng, n: [1] * n,
            "labels": rng.choice([a_class, a_target, tags, lambda rng, _: rng.random()]),
            "weights": lambda rng, n: [rng.random() for _ in range(n)],
            "vector": lambda rng, _: [0.5, 0.25],
            "flag": lambda rng, _: rng.random() < 0.5,
            "text": lambda rng, n: "a" * n,
        }
        chosen = dict(rng.sample(list(makers.items()), rng.randint(0, 4)))
        table = pa.Table.from_pylist(token_rows([3, *(rng.randint(0, 6) for _ in range(9))], seed, **chosen))
        table = table.set_column(0, "input_ids", table["input_ids"].cast(pa.list_(pa.int8()))).slice(seed % 2)
        collator = bl.Collator(
            pad_id=300, padding_side=rng.choice(["left", "right"]), multiple_of=rng.choice([None, 4])
        )
        with contextlib.suppress(NotPlainError):
            prepared += bool(PreparedTable(collator, table.to_batches()[0]))
        loader = bl.loader(table, collator, batch_size=rng.randint(1, 4), shuffle=True)
        for batch in loader:
            expected = loader.collator(table.take(batch.row_ids))
            torch.testing.assert_close(dict(batch), dict(expected), rtol=0, atol=0, msg=str(seed))
            assert (batch.rows(), batch.meta) == (expected.rows(), expected.meta), seed
    assert prepared > len(SEEDS) / 2
