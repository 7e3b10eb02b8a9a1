"""A number is exact, or rounded as any float is, or the user hears of it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import batchloom as bl
from tests.support import tiny, token_rows

TIMES = [1_700_000_000.0, 1_700_000_030.0]
ROUNDED = {
    "times": TIMES,
    "lists of times": [TIMES, TIMES[:1]],
    "an id beside a float": [16777217, 0.5],
    "days with a fraction": [2460000.1, 2460000.6],
    "too small": [1e-60, 0.5],
    "a list beside an array": [TIMES, np.zeros(2, np.float32)],
    "tensors of two dtypes": [torch.tensor([16777217]), torch.tensor([0.5])],
}


def rows_of(values, **others):
    return [{"value": value, **others} for value in values]


@pytest.mark.parametrize("others", [{}, {"input_ids": [5]}])
@pytest.mark.parametrize("name", ROUNDED)
def test_lost_digits_are_reported_by_field_and_a_dtype_keeps_them(name, others):
    rows = rows_of(ROUNDED[name], **others)
    with pytest.warns(bl.BatchWarning, match="field 'value'.*float64"):
        assert bl.collate(rows)["value"].dtype == torch.float32
    exact = bl.collate(rows, fields={"value": bl.Field(dtype=torch.float64)})["value"]
    assert exact[0].reshape(-1).tolist() == np.ravel(ROUNDED[name][0]).tolist()
    assert bl.collate(rows, fields={"value": bl.Field(dtype=torch.float32)})["value"].dtype == torch.float32


@pytest.mark.parametrize("values", [[0.1, 1 / 3], [345678.91, -1e9], [1e30, float("inf")], [0.0, float("nan")]])
def test_ordinary_rounding_is_not_reported(values):
    for rows in (rows_of(values), pa.Table.from_pylist(rows_of(values, input_ids=[5]))):
        torch.testing.assert_close(bl.collate(rows)["value"], torch.tensor(values), equal_nan=True)


def test_a_table_of_times_is_reported_by_a_loader_and_by_check():
    table = pa.Table.from_pylist(rows_of(TIMES, input_ids=[5]))
    with pytest.warns(bl.BatchWarning, match="field 'value'"):
        list(bl.loader(table, batch_size=2))
    report = bl.check(table)
    assert report.ok and [finding.field for finding in report.warnings] == ["value"]


def test_ids_in_a_pandas_column_with_a_gap():
    frame = pd.DataFrame({"id": [16777217, None, 3]})
    with pytest.warns(bl.BatchWarning, match="field 'id'"):
        list(bl.loader(frame, bl.Collator(fields={"id": bl.Field(optional=True)}), batch_size=3))
    (batch,) = bl.loader(frame, bl.Collator(fields={"id": bl.Field(optional=True, dtype=torch.int64)}), batch_size=3)
    assert batch["id"].tolist() == [16777217, 0, 3]


def test_an_integer_that_even_float64_rounds():
    rows = rows_of([2**60 + 1, 3.0])
    with pytest.warns(bl.BatchWarning, match="field 'value'"):
        bl.collate(rows, fields={"value": bl.Field(dtype=torch.int64)})
    results = bl.evaluate(tiny("bert"), rows_of([2**60 + 1, 3.0], input_ids=[5]), keep=["value"])
    assert [row["value"] for row in results] == [2**60 + 1, 3.0]


def test_a_kept_field_is_exact_and_is_reported_only_if_a_step_may_read_it():
    rows = [{**row, "time": time} for row, time in zip(token_rows([3, 4]), TIMES, strict=True)]
    assert [float(row["time"]) for row in bl.evaluate(tiny("bert"), rows, keep=["time"])] == TIMES
    with pytest.warns(bl.BatchWarning, match="field 'time'"):
        bl.evaluate(None, rows, step=lambda _, batch: {"age": batch["time"] - TIMES[0]}, keep=["age"])
