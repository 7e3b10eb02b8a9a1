"""Whether bytes that pass their checksum are what the format says. A checksum finds accidents, but anyone can make one.

Each function raises `ValueError`, or whatever a malformed value makes Python raise; `damage_in` names the file.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom.core import codec
from batchloom.core.errors import BatchError, phrase
from batchloom.core.layout import Array, Ints
from batchloom.core.tree import MAX_DEPTH, path_from_json, path_to_json

_MAX_AXES = 64


class DamageError(BatchError):
    @classmethod
    def of(cls, file: FilePath | str, what: str) -> DamageError:
        return cls(
            f"{file} is {what}. Run {phrase('the same call')} again to recompute its rows, "
            f"or read the others with {phrase('Results.open(folder, partial=True)')}."
        )


@contextmanager
def damage_in(file: FilePath | str) -> Iterator[None]:
    """Around the parsing of a file: a malformed value makes Arrow, JSON, NumPy and torch raise errors of many types."""
    try:
        yield
    except (BatchError, MemoryError):
        raise
    except FileNotFoundError:
        raise DamageError.of(file, "missing") from None
    except Exception as error:
        raise DamageError.of(file, f"unreadable ({type(error).__name__}: {str(error)[:200]})") from None


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def only_batch(data: pa.Buffer) -> pa.RecordBatch:
    """The record batch of an Arrow file, as a view of `data`. It is never larger than the file."""
    require(data[:6] == pa.py_buffer(b"ARROW1"), "it is not an Arrow file")
    messages = pa.ipc.MessageReader.open_stream(data[8:])
    schema, message = pa.ipc.read_schema(messages.read_next_message()), messages.read_next_message()
    for field in schema:
        kind = field.type.value_type if pa.types.is_large_list(field.type) else field.type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        require(is_number or field.type == pa.large_string(), f"it has a column of type {field.type}")
    is_current = message.type == "record batch" and message.metadata_version == pa.ipc.MetadataVersion.V5
    require(is_current and _is_plain(message, schema), "its rows are not stored plainly")
    batch = pa.ipc.read_record_batch(message, schema)
    batch.validate(full=True)
    return batch


def _is_plain(message: pa.ipc.Message, schema: pa.Schema) -> bool:
    """pyarrow unpacks a compressed body unasked, to any size. So it is first given zeros, which no codec can unpack."""
    blank = np.zeros(8 + message.metadata.size + message.body.size, np.uint8)  # Untouched pages take no memory.
    header = b"\xff" * 4 + message.metadata.size.to_bytes(4, "little") + message.metadata.to_pybytes()
    blank[: len(header)] = np.frombuffer(header, np.uint8)
    try:
        pa.ipc.read_record_batch(pa.py_buffer(blank), schema)
    except (OSError, pa.ArrowInvalid):
        return False
    return True


def check_path(keys: Any) -> None:
    require(isinstance(keys, list) and 0 < len(keys) <= 2 * MAX_DEPTH, "a path is not a list of keys")
    require(path_to_json(path_from_json(keys)) == keys, "a path is not a list of keys")


def check_shard(table: pa.RecordBatch) -> None:
    ids = _numbers(table[0], pa.int64())
    require(table.schema.names[0] == "row_id" and len(ids) and ids.min() >= 0, "it has no row ids")
    rows = [notes["rows"] for notes in json.loads(table.schema.metadata[b"batches"])]
    require(all(type(n) is int and n >= 0 for n in rows) and sum(rows) == len(ids), "its batches are not its rows")
    table.schema.metadata[b"run"].decode()
    paths, columns = [], zip(list(table.schema)[1:], table.columns[1:], strict=True)
    for field, column in columns:
        metadata = {key.decode(): value.decode() for key, value in field.metadata.items()}
        check_path(keys := json.loads(metadata["path"]))
        paths.append(path_from_json(keys))
        if metadata["kind"] == "tensor":
            shape_field, shapes = next(columns)
            require(not shape_field.metadata, f"{field.name!r} has no shapes")
            _check_tensors(column, shapes, codec.dtype_named(metadata["dtype"]))
        else:
            require(metadata["kind"] in ("text", "json") and field.type == pa.large_string(), "a column is not text")
    require(len(set(paths)) == len(paths), "two columns have one path")


def _check_tensors(lists: pa.Array, shape_lists: pa.Array, dtype: torch.dtype) -> None:
    require(not lists.null_count and not shape_lists.null_count, "a tensor is null")
    values = _numbers(lists.values, _stored_as(dtype))
    require(dtype != torch.bool or values.max(initial=0) <= 1, "a boolean is neither 0 nor 1")
    shapes = _numbers(shape_lists.values, pa.int64()).reshape(len(lists), -1)
    axes = shapes.shape[1]
    require(np.array_equal(shape_lists.offsets, axes * np.arange(len(lists) + 1)), "its tensors differ in their axes")
    require(axes <= _MAX_AXES and shapes.min(initial=0) >= 0, "a shape is not one")
    require(np.log2(np.maximum(shapes, 1)).sum(axis=1).max() < 56, "a shape is not one")  # Its product would overflow.
    sizes = shapes.prod(axis=1) * (2 if dtype.is_complex else 1)
    require(np.array_equal(np.diff(lists.offsets.to_numpy()), sizes), "a shape does not fit its values")


def _stored_as(dtype: torch.dtype) -> pa.DataType:
    bits = 8 * dtype.itemsize
    if dtype.is_complex:
        return pa.type_for_alias(f"float{bits // 2}")
    as_bits = dtype in (torch.bool, torch.bfloat16) or (dtype.is_floating_point and bits == 8)
    return pa.type_for_alias(f"uint{bits}" if as_bits else codec.dtype_name(dtype))


def _numbers(array: pa.Array, kind: pa.DataType) -> Array:
    require(array.type == kind and not array.null_count, f"expected {kind} without nulls, but found {array.type}")
    return array.to_numpy()  # type: ignore[no-any-return]


def read_index(index: pa.RecordBatch, rows: int | None, shards: int) -> tuple[Array, Array, Ints]:
    """Each row's shard and its position there, and how many rows each shard should have."""
    shard_of, position_of = (_numbers(index[name], pa.int32()) for name in ("shard", "position"))
    require(len(index) == rows, f"it does not have the manifest's {rows} rows")
    require(shard_of.min(initial=0) >= 0 and shard_of.max(initial=-1) < shards, "it names shards that are not there")
    return shard_of, position_of, np.bincount(shard_of, minlength=shards)


def check_indexed(ids: Ints, place: int, shard_of: Array, position_of: Array, rows: int) -> None:
    """The shard has exactly the rows that the index looks for in it, each where the index looks."""
    require(len(ids) == rows and ids.max() < len(shard_of), "it does not have the rows that the index lists")
    is_found = (shard_of[ids] == place).all() and np.array_equal(position_of[ids], np.arange(rows))
    require(is_found, "it does not have the rows that the index lists")
