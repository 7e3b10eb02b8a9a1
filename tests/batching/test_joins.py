"""Joined fields, lists and token axes, against plain `torch.cat` and against collating the rows anew."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
import torch

import batchloom as bl
from tests.graphs import FIELDS, graphs, joined_by_hand
from tests.support import plain

CONCAT = bl.Field(join="concat")


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert plain(dict(found)) == plain(dict(expected))
    for name, value in expected.items():
        assert not torch.is_tensor(value) or found[name].shape == value.shape


@pytest.mark.parametrize("form", ["tensors", "lists", "arrow"])
def test_graphs_are_joined_and_their_edges_offset(form):
    rows = graphs(9)
    given = rows if form == "tensors" else plain(rows)
    batch = bl.collate(pa.Table.from_pylist(given) if form == "arrow" else given, fields=FIELDS)
    assert_same(batch, joined_by_hand(rows))
    assert batch.num_rows == 9
    assert plain(batch.rows()) == plain(rows)
    assert "joined on axis 1" in repr(batch)


@pytest.mark.parametrize("seed", range(40))
def test_selecting_equals_collating_those_rows(seed):
    rng = random.Random(seed)
    axis, ndim = rng.choice([(0, 1), (0, 2), (1, 2), (1, 3), (2, 3)])
    vary = [other for other in range(ndim) if other != axis and rng.random() < 0.3]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64])

    def row(number):
        shape = [rng.randint(0, 4) if at == axis else rng.randint(1, 3) if at in vary else 2 for at in range(ndim)]
        value = None if rng.random() < 0.3 else torch.randint(1, 9, shape).to(dtype)
        return {"input_ids": [5] * rng.randint(1, 5), "a": {"b": value}, "boxes": {"n": [number] * number}}

    fields = {"a.b": bl.Field(join="concat", axis=axis, vary=vary, index="owner"), "boxes": bl.Field(join="list")}
    collator = bl.Collator(fields=fields, pack=rng.random() < 0.3, padding_side=rng.choice(["left", "right"]))
    rows = [row(number) for number in range(6)]
    batch = pickle.loads(pickle.dumps(collator(rows)))
    for back, given in zip(batch.rows(), rows, strict=True):
        value = given["a"]["b"]
        assert back["boxes"] == given["boxes"]
        assert value is None or not value.numel() or torch.equal(back["a"]["b"], value)
    for _ in range(4):
        chosen = rng.choices(range(6), k=rng.randint(1, 4))
        assert_same(batch.select(chosen), collator([rows[position] for position in chosen]))


def test_a_row_may_have_no_entries_in_any_spelling():
    values = [None, [], np.zeros((0, 2), np.float32), [[1.0, 2.0]], torch.zeros(0), [[3.0, 4.0], [5.0, 6.0]]]
    batch = bl.collate([{"n": 1}, *({"n": 1, "x": value} for value in values)], fields={"x": FIELDS["x"]})
    assert plain(dict(batch)) == {"n": [1] * 7, "x": [[1, 2], [3, 4], [5, 6]], "batch": [4, 6, 6]}
    assert list(batch.select([0, 1])) == list(bl.collate([{"n": 1}], fields={"x": CONCAT})) == ["n"]
    edges = bl.Field(join="concat", axis=1, shape=(2, None), dtype=torch.int64)
    for rows in ([{"n": 1}], [{"n": 1, "e": []}], [{"n": 1, "e": [[], []]}]):
        assert bl.collate(rows, fields={"e": edges})["e"].shape == (2, 0)


def test_offsets_may_come_from_a_count_and_leave_negative_values():
    rows = [{"nodes": 3, "parent": [-1, 0, 0]}, {"nodes": 2, "parent": [1, -1]}]
    batch = bl.collate(rows, fields={"parent": bl.Field(join="concat", offset_by="nodes")})
    assert batch["parent"].tolist() == [-1, 0, 0, 4, -1]
    assert batch.select([1, 0])["parent"].tolist() == [1, -1, -1, 2, 2]
    assert batch.rows() == rows


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"edge_index": [[0], [99]]}, "holds the index 99, but the row has"),
        ({"edge_index": [[0], [0], [0]]}, r"shape \(3, 1\)"),
        ({"x": torch.ones(9, 5)}, r"shape \(9, 5\)"),
    ],
)
def test_a_bad_graph_is_named_by_the_collator_and_by_check(change, problem):
    rows = graphs(8)
    rows[5] |= change
    with pytest.raises(bl.BatchError, match=problem) as caught:
        bl.collate(rows, fields=FIELDS)
    assert (caught.value.field, caught.value.position) == (*change, 5)
    assert [fault.row for fault in bl.check(rows, bl.Collator(fields=FIELDS)).faults] == [5]


def test_indices_that_outgrow_their_dtype_are_refused():
    rows = [{"x": torch.ones(200, 4), "edge_index": torch.full((2, 1), 199, dtype=torch.uint8)}] * 2
    with pytest.raises(bl.BatchError, match="cannot hold the indices"):
        bl.collate(rows, fields=FIELDS)


@pytest.mark.parametrize("as_lists", [False, True])
def test_edges_are_never_padded_unasked(as_lists):
    rows = plain(graphs(6)) if as_lists else graphs(6)
    with pytest.raises(bl.BatchError, match="join='concat'"):
        bl.collate(rows)
    assert "join='concat'" in str(report := bl.check(rows))
    assert not report.ok
    assert bl.check(rows, bl.Collator(fields=FIELDS)).ok


@pytest.mark.parametrize(
    "options",
    [{"join": "stack"}, {"axis": 1}, {"offset_by": "x"}, {"join": "list", "mask": "m"}, {"join": "concat", "axis": -1}],
)
def test_options_that_do_not_fit_are_refused(options):
    with pytest.raises(bl.BatchError, match="Field"):
        bl.Field(**options)


@pytest.mark.parametrize("as_table", [False, True])
def test_a_list_has_each_rows_own_tensors(as_table):
    rows = [
        {"n": 1.0, "label": {"boxes": [[0.5, 1, 2, 3]], "classes": [7], "name": "a"}},
        {"n": 2.0, "label": {"boxes": [], "classes": [], "name": "b"}},
    ]
    fields = {"label": bl.Field(join="list"), "label.boxes": bl.Field(shape=(None, 4), dtype=torch.float32)}
    data = pa.Table.from_pylist(rows) if as_table else rows
    batch = bl.collate(data, fields=fields).to(torch.float16)
    first, second = batch["labels"]
    assert (first["boxes"].dtype, first["classes"].tolist(), first["name"]) == (torch.float32, [7], "a")
    assert (second["boxes"].shape, second["classes"].dtype) == ((0, 4), torch.int64)
    assert batch.rows() == rows
    assert batch.select([1, 1]).rows() == [rows[1]] * 2
    assert "dict     list" in str(report := bl.check(data, bl.Collator(fields=fields)))
    assert report.ok
    with pytest.raises(bl.BatchError, match=r"'label'.*missing"):
        bl.collate([rows[0], {"n": 1.0}], fields=fields)
    assert {fault.row for fault in bl.check([*rows, {"n": 1.0}], bl.Collator(fields=fields)).faults} == {2}


def test_gathering_a_batch_gives_each_row_its_own_entries():
    rows = graphs(4)
    gathered = bl.gather(bl.collate(rows, fields=FIELDS))
    assert plain(gathered["edge_index"]) == [row["edge_index"].tolist() for row in rows]
    assert plain(gathered["x"]) == [row["x"].tolist() for row in rows]


@pytest.mark.filterwarnings("ignore:truncated")
@pytest.mark.parametrize("name", ["position_ids", "declared"])
@pytest.mark.parametrize(
    "options",
    [
        {"padding_side": "left"},
        {"padding_side": "left", "multiple_of": 8},
        {"max_length": 4, "overflow": "truncate"},
        {"pack": True},
        {"pack": True, "multiple_of": 8},
    ],
)
def test_several_positions_a_token_move_with_the_tokens(name, options):
    ids = [torch.arange(5, 5 + length) + 10 * length for length in (3, 6, 2)]
    rows = [{"input_ids": own, name: torch.stack([own, 2 * own, 3 * own])} for own in ids]
    collator = bl.Collator(fields={name: bl.Field(token_axis=1)} if name == "declared" else None, **options)
    batch = collator(rows)
    for own in (batch, batch.select([2, 0]), batch if batch.packing else batch.padded_on("right").padded_on("left")):
        assert torch.equal(own[name], own["input_ids"][:, None] * torch.tensor([1, 2, 3])[:, None])
    assert plain([row[name] for row in batch.rows()]) == [
        row[name][:, : options.get("max_length")].tolist() for row in rows
    ]
    assert bl.check(rows, collator).ok


def test_a_field_with_a_token_axis_needs_an_entry_for_each_token():
    rows = [{"input_ids": [5, 6], "p": [[0, 1]] * 3}, {"input_ids": [5, 6], "p": [[0]] * 3}]
    with pytest.raises(bl.BatchError, match=r"shape \(3, 1\).*one entry for each token"):
        bl.collate(rows, fields={"p": bl.Field(token_axis=1)})
