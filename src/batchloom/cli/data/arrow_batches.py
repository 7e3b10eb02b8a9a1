"""Arrow data made safe to hand on: valid, of plain types, and in pieces of a bounded size."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from batchloom.cli.data import limits
from batchloom.core.errors import BatchError


def plain_schema(schema: pa.Schema, name: str) -> pa.Schema:
    """The schema without dictionaries and views, in which a few bytes can stand for very many."""
    limits.check_columns(len(schema), name)
    if repeated := [column for column, times in Counter(schema.names).items() if times > 1]:
        raise BatchError(f"{name}: two columns are named {repeated[0][:40]!r}. Rename one.")
    return pa.schema([(field.name, _plain(field.type, f"{name}, column {field.name!r}", 1)) for field in schema])


def _plain(kind: pa.DataType, where: str, depth: int) -> pa.DataType:
    def child(field: pa.Field) -> pa.Field:
        if depth >= limits.NESTING:
            raise limits.too_deep(where)
        return field.with_type(_plain(field.type, where, depth + 1))

    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type, where, depth)
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type, where, depth)
    if pa.types.is_struct(kind):
        return pa.struct(list(map(child, kind)))
    if pa.types.is_map(kind):
        return pa.map_(child(kind.key_field), child(kind.item_field), kind.keys_sorted)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(child(kind.value_field), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(child(kind.value_field))
    if kind.num_fields:
        raise BatchError(f"{where}: the type {kind} is not read. Save the column as lists or structs, or drop it.")
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def as_plain(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Not `batch.cast`, which breaks a list of nulls even if its type stays the same."""
    pairs = zip(batch.columns, schema.types, strict=True)
    return pa.record_batch([array if array.type == kind else array.cast(kind) for array, kind in pairs], schema=schema)


def pieces(batch: pa.RecordBatch, name: str, first_row: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    """The batch cut to the size of blocks, each with its weight."""
    size = sum(map(_weight, batch.columns))
    if size > limits.BLOCK_BYTES and len(batch) > 1:
        half = len(batch) // 2
        yield from pieces(batch.slice(0, half), name, first_row)
        yield from pieces(batch.slice(half), name, first_row + half)
    elif size > limits.ROW_BYTES:
        raise row_too_large(f"{name}, row {first_row + 1}")
    elif len(batch):
        yield batch, size


def row_too_large(where: str) -> BatchError:
    return BatchError(f"{where}: a row has more than {limits.ROW_BYTES:,} bytes, which is the limit. Split it.")


def _weight(array: pa.Array) -> int:
    """Its bytes, counting at least 8 for each value: nulls and empty structs take none in Arrow, but do in Python."""
    kind = array.type
    if pa.types.is_struct(kind):
        return 8 * len(array) + sum(_weight(array.field(place)) for place in range(kind.num_fields))
    if not kind.num_fields:
        return max(array.nbytes, 8 * len(array))
    if pa.types.is_fixed_size_list(kind):
        start, stop = array.offset * kind.list_size, (array.offset + len(array)) * kind.list_size
    else:
        start, stop = (array.offsets[0].as_py(), array.offsets[-1].as_py()) if len(array) else (0, 0)
    return 8 * len(array) + _weight(array.values.slice(start, stop - start))


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column's ids, which `datasets` keeps in the schema."""
    found = {}
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):  # Other programs' notes, or none.
        features: dict[str, Any] = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            while isinstance(feature, list) or (isinstance(feature, dict) and "feature" in feature):
                feature = feature[0] if isinstance(feature, list) and feature else dict(feature)["feature"]
            if feature.get("_type") == "ClassLabel":
                found[column] = list(map(str, feature["names"]))
    return found
