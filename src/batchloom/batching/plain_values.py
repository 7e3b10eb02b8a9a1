"""Reading rows for the short way: each field is flat lists, one number a row, or objects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching import arrow_values
from batchloom.batching.field import Field, field_for
from batchloom.batching.names import IDS
from batchloom.batching.number_lists import pack_lists
from batchloom.batching.reading import Rows, read_column, top_level
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Ints

_SIGNED = {pa.Int8Array, pa.Int16Array, pa.Int32Array, pa.Int64Array}


class NotPlainError(Exception):
    """These rows, or this collator, need the general way."""


class Lists(NamedTuple):
    """A column of flat lists. They lie end to end in `values`; `None` there stands for all ones."""

    lengths: Ints
    values: Array | None


# `Lists`, an array with one number a row, or objects as one of `raw_columns` has them.
Columns = dict[str, Any]


def read_plain(rows: Rows, fields: Mapping[str, Field]) -> Columns:
    if fields and not all(field.meta for field in fields.values()):
        raise NotPlainError
    columns = dict(top_level(rows))
    if IDS not in columns:
        raise NotPlainError
    names = [name for name in columns if not field_for(fields, (name,)).meta] if fields else list(columns)
    read = _read_python if isinstance(rows, list) else _read_arrow
    try:
        for name in names:
            columns[name] = read(columns[name])
    except (BatchError, OverflowError):
        raise NotPlainError from None
    return columns


def _read_python(values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds == {list} and (flat := pack_lists(values)) is not None and flat.dtype.kind != "f":
        is_ones = flat.itemsize == 1 and flat.tobytes() == b"\1" * len(flat)
        return Lists(np.fromiter(map(len, values), np.int64, len(values)), None if is_ones else flat)
    if kinds == {int}:
        return np.array(values, np.int64)
    if kinds == {str}:
        return values
    first = values[0][0] if kinds == {list} and values[0] else values[0]
    if type(first) not in (int, float, bool, str):
        raise NotPlainError
    return _read_checked(values)


def _read_arrow(array: pa.Array) -> Any:
    if isinstance(array, (pa.ListArray, pa.LargeListArray)) and not array.null_count:
        if (items := _integers(array.values)) is not None:
            offsets = array.offsets.to_numpy().astype(np.int64)
            return Lists(offsets[1:] - offsets[:-1], items[offsets.item(0) : offsets.item(-1)])
    elif (numbers := _integers(array)) is not None:
        return numbers.astype(np.int64)
    if isinstance(array, pa.StructArray):
        raise NotPlainError
    return _read_checked(array)


def _integers(array: pa.Array) -> Array | None:
    return array.to_numpy() if type(array) in _SIGNED and not array.null_count else None


def _read_checked(values: Any) -> Any:
    """Floats, booleans and objects, by the general reader."""
    if not isinstance(values, list) and arrow_values.is_nested_numbers(values.type):
        raise NotPlainError
    column = read_column(values)
    if column is None:
        return values
    layout = column.ragged.layout
    if column.present is not None or column.form != "python" or layout.ndim > 1:
        raise NotPlainError
    if not layout.ndim:
        return column.ragged.values.numpy()
    if column.ragged.values.dtype not in (torch.int64, torch.float32):  # A boolean may not hold its padding value.
        raise NotPlainError
    return Lists(layout.shapes[:, 0], column.ragged.values.numpy())
