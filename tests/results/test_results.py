import csv
import datetime
import decimal
import json
import math
import pickle

import numpy as np
import pytest
import torch
from pyarrow import parquet

import batchloom as bl
from batchloom.results import opening, reader
from tests.support import plain

ROWS = [{"input_ids": list(range(5, 5 + n)), "name": f"r{n}"} for n in (3, 1, 4, 2)]


def step(_, batch):
    ids = batch["input_ids"]
    return {
        "layers": (ids, -ids),
        "grid": ids[:, :, None] * ids[:, None],
        "count": batch["attention_mask"].sum(1).tolist(),
    }


@pytest.fixture(params=["memory", "spilled", "folder", "reopened", "reopened lazily"])
def evaluate(request, tmp_path, monkeypatch):
    """`evaluate` with each kind of results. Every test here holds for them all."""

    def run(rows, step, keep, **options):
        where = {"memory": {}, "spilled": {"memory_limit": 100}}.get(request.param, {"out": tmp_path / "out"})
        results = bl.evaluate(None, rows, step=step, keep=keep, batch_size=2, **where, **options)
        if request.param == "reopened lazily":
            monkeypatch.setattr(opening, "_VERIFY_AT_OPEN_BYTES", 0)
        return bl.Results.open(tmp_path / "out") if "reopened" in request.param else results

    return run


@pytest.fixture
def results(evaluate):
    return evaluate(ROWS, step, ["layers", "grid", "count", "name"], metrics={"rows": len})


def test_rows_by_index_slice_and_iteration(results):
    assert plain(results[1]) == {"layers": [[5], [-5]], "grid": [[25]], "count": 1, "name": "r1"}
    assert type(results[1]["layers"]) is tuple
    assert [row["name"] for row in results] == ["r3", "r1", "r4", "r2"]
    assert [row["name"] for row in [results[-1], *results[::2]]] == ["r2", "r3", "r4"]
    assert results.names == ["layers", "grid", "count", "name"]
    with pytest.raises(IndexError):
        results[4]


def test_columns(results):
    assert list(results.column("count")) == [3, 1, 4, 2]
    assert plain(results.column("layers")[3]) == [[5, 6], [-5, -6]]
    assert plain(results.column("layers.1")[3]) == [-5, -6]


def test_padded(results):
    assert results.padded("layers.0", fill=-1).tolist() == [
        [5, 6, 7, -1],
        [5, -1, -1, -1],
        [5, 6, 7, 8],
        [5, 6, -1, -1],
    ]
    assert torch.equal(results.padded("layers")[1], -results.padded("layers.0"))
    assert results.padded("grid")[3].tolist() == [[25, 30, 0, 0], [30, 36, 0, 0], [0] * 4, [0] * 4]
    assert results.padded("count").tolist() == [3, 1, 4, 2]


@pytest.mark.parametrize(
    ("call", "advice"),
    [(lambda r: r.column("logits"), "keep="), (lambda r: r.padded("name"), "column"), (lambda r: r["name"], "column")],
)
def test_mistakes_say_what_to_write(results, call, advice):
    with pytest.raises(bl.BatchError, match=advice):
        call(results)


def test_results_hold_real_positions_only():
    results = bl.evaluate(None, ROWS, step=step, keep=["grid"], batch_size=2)
    storages = {row["grid"].untyped_storage().data_ptr(): row["grid"].untyped_storage().nbytes() for row in results}
    assert sum(storages.values()) == 8 * (9 + 1 + 16 + 4)


def test_results_can_be_pickled(results):
    assert plain(list(pickle.loads(pickle.dumps(results)))) == plain(list(results))


def test_nothing_is_kept_by_default(evaluate):
    assert list(evaluate(ROWS, step, None)) == [{}] * 4


def test_no_rows(evaluate):
    results = evaluate([], step, ["grid"])
    assert (len(results), results.metrics, results.to_arrow().num_rows) == (0, {}, 0)


def test_metrics_and_stats(results):
    assert (results.metrics, results.stats["batches"], list(results.row_ids)) == ({"rows": 4}, 2, [0, 1, 2, 3])


DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint64 float16 bfloat16"
DTYPES += " float32 float64 complex64 complex128 float8_e4m3fn"


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in DTYPES.split()], ids=str)
def test_every_dtype_comes_back_bit_for_bit(evaluate, dtype):
    def value(n):
        return (
            torch.tensor([1.5, 131072.0, 0.0] * n)
            .clamp(max=131072 if dtype == torch.bfloat16 else 99)
            .view(n, 3)
            .to(dtype)
        )

    results = evaluate(
        [{"n": n} for n in (2, 0, 1)], lambda _, batch: [value(n) for n in batch["n"].tolist()], ["output"]
    )
    assert [(row["output"].dtype, row["output"].shape, row["output"].tolist()) for row in results] == [
        (dtype, (n, 3), value(n).tolist()) for n in (2, 0, 1)
    ]
    assert results.padded("output")[2].tolist() == [*value(1).tolist(), [0, 0, 0]]
    assert len(results.to_arrow()["output"][0].as_py()) == 2


def test_objects_come_back_as_they_were(evaluate):
    objects = [None, "", "é\0\ud800", b"\xff", 2**70, float("inf"), True, (1, [2.5]), {"$": 1, 2: None}, {"a": ["b"]}]
    objects += [datetime.datetime(2020, 1, 2, 3, 4), datetime.date(2020, 1, 2), decimal.Decimal("1.10"), [[1], [2, 3]]]
    rows = [{"x": 1, "thing": thing} for thing in objects]
    results = evaluate(rows, lambda *_: None, ["thing"], collator=bl.Collator(fields={"thing": bl.Field(meta=True)}))
    assert [repr(row["thing"]) for row in results] == list(map(repr, objects))


def test_jagged_and_optional_inputs_and_nested_names(evaluate):
    rows = [
        {"c": [[5, 6], [7]], "m": {"y": 1.5, 3: "a"}},
        {"c": [[8]], "m": {"y": None, 3: "b"}},
        {"c": [[9, 9]], "m": {"y": 2.0, 3: "c"}},
    ]
    results = evaluate(rows, lambda *_: None, ["c", "m"], collator=bl.Collator(fields={"m.y": bl.Field(optional=True)}))
    assert plain(list(results)) == rows
    assert results.padded("m.y", fill=-1).tolist() == [1.5, -1, 2]
    assert results.to_arrow().to_pydict() == {
        "row_id": [0, 1, 2],
        "c": [row["c"] for row in rows],
        "m.y": [1.5, None, 2],
        "m.3": ["a", "b", "c"],
    }


def expected_table():
    return [
        {
            "row_id": n,
            "layers.0": ids,
            "layers.1": [-id_ for id_ in ids],
            "grid": [[a * b for b in ids] for a in ids],
            "count": len(ids),
            "name": row["name"],
        }
        for n, (row, ids) in enumerate((row, row["input_ids"]) for row in ROWS)
    ]


def test_tables(results, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK_ROWS", 3)
    assert results.to_arrow().to_pylist() == expected_table()
    assert list(results.to_dataset()) == list(results.to_dataset(tmp_path / "rows.arrow")) == expected_table()
    assert results.to_pandas()["count"].tolist() == [3, 1, 4, 2]


def read_csv(file):
    with file.open(newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


READERS = {
    "parquet": lambda file: parquet.read_table(file).to_pylist(),
    "jsonl": lambda file: list(map(json.loads, file.read_text().splitlines())),
    "csv": lambda file: [
        {name: cell if name == "name" else json.loads(cell) for name, cell in row.items()} for row in read_csv(file)
    ],
}


@pytest.mark.parametrize("kind", READERS)
def test_export(results, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 100)
    results.export(tmp_path / f"rows.{kind}")
    assert READERS[kind](tmp_path / f"rows.{kind}") == expected_table()


def test_text_stays_text_in_csv(evaluate, tmp_path):
    texts = ["=1+1", "+SUM(A1)", "-2", "@x", "\t=1", " =1", "a=b", 'say "hi",\nthen']
    evaluate([{"=name": text, "x": -2} for text in texts], lambda *_: None, ["=name", "x"]).export(tmp_path / "a.csv")
    rows = read_csv(tmp_path / "a.csv")
    assert [row["'=name"] for row in rows] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert {row["x"] for row in rows} == {"-2"}


def test_a_column_of_mixed_types_is_exported_as_json_and_nan_is_reported(evaluate, tmp_path):
    rows = [{"x": x, "id": id_} for x, id_ in [(1, 1), (2, 2), (math.nan, "c")]]
    results = evaluate(rows, lambda *_: None, ["x", "id"], collator=bl.Collator(fields={"id": bl.Field(meta=True)}))
    with pytest.warns(bl.BatchWarning, match="1 NaN"):
        results.export(tmp_path / "a.jsonl")
    assert [(row["x"], json.loads(row["id"])) for row in READERS["jsonl"](tmp_path / "a.jsonl")] == [
        (1, 1),
        (2, 2),
        (None, "c"),
    ]


@pytest.mark.parametrize("name", ["rows.xlsx", "nowhere/rows.csv"])
def test_an_export_that_cannot_be_written_is_refused(results, tmp_path, name):
    with pytest.raises(bl.BatchError, match="rows"):
        results.export(tmp_path / name)


def test_one_column_of_equal_shapes_is_exported_as_npy(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK_ROWS", 3)
    halves = lambda _, batch: {"ids": batch["input_ids"], "sums": batch["input_ids"].sum(1)[:, None].bfloat16() / 2}  # noqa: E731
    results, file = evaluate(ROWS, halves, ["ids", "sums", "name"]), tmp_path / "a.npy"
    results.export(file)
    assert (np.load(file).dtype, np.load(file).tolist()) == ("float32", [[sum(row["input_ids"]) / 2] for row in ROWS])
    for column, message in (("ids", "dataset row 1: .*one shape"), ("name", "array of numbers"), ("x", "not kept")):
        with pytest.raises(bl.BatchError, match=message):
            results.export(file, column)
    assert np.load(file).shape == (4, 1)
