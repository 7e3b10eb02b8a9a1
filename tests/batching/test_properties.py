import random

import numpy as np
import pyarrow as pa
import pytest
import torch

import batchloom as bl
from batchloom.core.tree import walk
from tests.support import plain, random_nested_rows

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
