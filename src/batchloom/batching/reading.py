"""A list of rows or an Arrow table to one column a field."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching import arrow_values, python_values
from batchloom.batching.column import Column, cast, loses_digits
from batchloom.batching.field import Field, field_for
from batchloom.batching.names import LABELS, input_name
from batchloom.core.errors import BatchError
from batchloom.core.layout import Bools
from batchloom.core.tree import Children, Path, walk

ARROW_TABLES = (pa.Table, pa.RecordBatch)
Rows = Any  # A sequence of mappings, or one of `ARROW_TABLES`.
_NONE = type(None)
_OFFSET_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def check_rows(rows: Any, *, tuples: bool = False) -> Rows:
    """`rows` as a list of mappings or an Arrow table, with at least one row.

    `tuples` are for a `Collator` only. What their items mean to another collator is not known.
    """
    if not isinstance(rows, (list, *ARROW_TABLES)) and not isinstance(rows := as_table(rows), pa.Table):
        if isinstance(rows, (Mapping, str, bytes)) or not isinstance(rows, Iterable):
            raise BatchError(
                f"expected a list of rows or an Arrow table, but got one {type(rows).__name__}. "
                "Write [row] for one row, or pyarrow.table(columns) for a mapping of columns."
            )
        rows = list(rows)
    if not len(rows):
        raise BatchError("there are no rows to collate: the batch is empty. Pass at least one row.")
    if isinstance(rows, list) and set(map(type, rows)) != {dict}:
        rows = list(map(with_names, rows)) if tuples else rows
        for position, row in enumerate(rows):
            require_mapping(row, position=position)
    return rows


def with_names(row: Any) -> Any:
    """A tuple as a mapping. Its last item is the label, and an input that is a mapping has names already."""
    if not isinstance(row, tuple) or not row:
        return row
    if hasattr(row, "_fields"):
        return dict(zip(getattr(row, "_fields"), row, strict=True))  # noqa: B009
    inputs, label = (row[:-1], {LABELS: row[-1]}) if len(row) > 1 else (row, {})
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return {**inputs[0], **label}
    return {input_name(place): value for place, value in enumerate(inputs)} | label


def as_table(data: Any) -> Any:
    """Another library's table, such as a polars frame, as Arrow's. Anything else stays as it is."""
    if isinstance(data, ARROW_TABLES) or not hasattr(data, "__arrow_c_stream__"):
        return data
    return arrow_reader(data).read_all()


def arrow_reader(data: Any) -> pa.RecordBatchReader:
    try:
        reader = pa.RecordBatchReader.from_stream(data)
    except pa.ArrowException as error:
        raise BatchError(f"the {type(data).__name__} is not a table of named columns ({error}). Make it one.") from None
    schema = pa.schema([_without_views(field) for field in reader.schema])
    return reader if schema == reader.schema else reader.cast(schema)


def _without_views(field: pa.Field) -> pa.Field:
    """polars gives text as views, out of which Arrow cannot take rows."""
    kind = field.type
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(map(_without_views, kind)))
    if pa.types.is_dictionary(kind):
        return field.with_type(pa.dictionary(kind.index_type, _OFFSET_TYPES.get(kind.value_type, kind.value_type)))
    if arrow_values.is_list(kind) and (inner := _without_views(kind.value_field)) != kind.value_field:
        return field.with_type(pa.large_list(inner))
    return field.with_type(_OFFSET_TYPES.get(kind, kind))


def require_mapping(value: Any, *, row: int | None = None, position: int | None = None) -> None:
    if not isinstance(value, Mapping):
        raise BatchError(
            f"a row must be a mapping from field names to values, but this is a {type(value).__name__}: "
            f"{reprlib.repr(value)}. Return a dict such as {{'input_ids': ...}}.",
            row=row,
            position=position,
        )


def raw_columns(rows: Rows, fields: Mapping[str, Field]) -> Iterator[tuple[Path, Any]]:
    """Each leaf field's values: a list with `None` where a row lacks the field, or an Arrow array."""

    def split(path: Path, node: Any) -> Children:
        if not path:
            return top_level(node)
        if fields and field_for(fields, path).is_whole:
            return None
        return _split_mappings(node) if isinstance(node, list) else _split_struct(node)

    return walk(rows, split)


def top_level(rows: Rows) -> list[tuple[str, Any]]:
    if isinstance(rows, list):
        children = _transpose(rows)
        names = [name for name, _ in children]
        are_sound = all(map(isinstance, names, repeat(str)))
    else:
        names = rows.schema.names
        children = list(zip(names, map(arrow_values.unwrap, rows.columns), strict=True))
        are_sound = len(set(names)) == len(names)
    if not are_sound:
        raise BatchError(f"field names must be distinct strings, but they are {reprlib.repr(names)}. Rename them.")
    return children


def _transpose(mappings: Sequence[Mapping[Any, Any]]) -> list[tuple[Any, list[Any]]]:
    keys: Any = mappings[0].keys()
    if len(set().union(*mappings)) > len(keys):
        keys = dict.fromkeys(chain.from_iterable(mappings))
    return [(key, [row.get(key) for row in mappings]) for key in keys]


def _split_mappings(values: list[Any]) -> Children:
    first = next((value for value in values if value is not None), None)
    if not isinstance(first, Mapping):
        return None
    if not all(value is None or isinstance(value, Mapping) for value in values):
        return None
    return _transpose([{} if value is None else value for value in values]) or None


def _split_struct(array: pa.Array) -> Children:
    if not isinstance(array, pa.StructArray) or array.null_count == len(array):
        return None
    names = [field.name for field in array.type]
    return list(zip(names, map(arrow_values.unwrap, array.flatten()), strict=True)) or None


def as_objects(values: Any) -> list[Any]:
    return values if isinstance(values, list) else list(values.to_pylist())


def own_copy(value: Any) -> Any:
    """A row that a collator may edit. Some pop its label or append to its lists, and it may be collated again."""
    if isinstance(value, MutableMapping):
        copied = copy.copy(value)
        copied.update({name: own_copy(child) for name, child in value.items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(value if value and isinstance(value[0], (int, float, str)) else map(own_copy, value))
    if type(value) is torch.Tensor:
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def read_column(values: Any, dtype: torch.dtype | None = None, *, exact: bool = False) -> Column | None:
    """The numeric column of one of `raw_columns`, or `None` if it holds objects or nothing at all.

    With `exact`, Python and Arrow floats stay float64.
    """
    present: Bools | None = None
    if isinstance(values, list):
        kinds = set(map(type, values))
        if kinds == {_NONE}:
            return None
        if _NONE in kinds:
            present = np.array([value is not None for value in values])
            values = [value for value in values if value is not None]
    else:
        if values.null_count == len(values) or not arrow_values.is_numeric(values.type):
            return None
        if values.null_count:
            present = values.is_valid().to_numpy(zero_copy_only=False)
            values = values.drop_null()
    try:
        if isinstance(values, list):
            column = python_values.read_values(values, kinds - {_NONE})
        else:
            column = arrow_values.read_array(values)
        if column is not None and not exact:
            given, column.ragged = column.ragged, cast(column.ragged, dtype or column.dtype)
            if dtype is None:
                column.is_rounded = column.is_rounded or loses_digits(given, column.ragged)
            elif dtype.is_floating_point and dtype != torch.float64:
                column.is_rounded = False
        elif column is not None and column.is_rounded:
            raise BatchError("holds floats beside an integer that no float can hold. Use integers only.")
    except BatchError as error:
        raise among(error, present) from None
    if column is not None:
        column.present = present
    return column


def among(error: BatchError, present: Bools | None) -> BatchError:
    """Turn a position among the rows that have a field into a position in the batch."""
    if present is not None and error.position is not None:
        error.position = int(np.flatnonzero(present)[error.position])
    return error
