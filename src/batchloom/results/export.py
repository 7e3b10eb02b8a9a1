"""Results as tables and files, in input order, a block of rows at a time."""

from __future__ import annotations

import base64
import csv
import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path as FilePath
from typing import Any

import pyarrow as pa
import torch

from batchloom.core import codec
from batchloom.core.errors import BatchError, count, warn
from batchloom.core.layout import offsets_of
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, map_leaves, name_of, split_except_numbers
from batchloom.results.chunk import Contents, as_cells, loaded
from batchloom.results.shard import write_whole

_BLOCK_ROWS, _BLOCK_BYTES = 8192, 16 * 2**20
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
# Lone surrogates have no UTF-8, and some readers take the others for line ends or terminal commands.
_KEPT_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_ARROW_REFUSALS = (pa.ArrowException, OverflowError, UnicodeEncodeError, TypeError)


def to_reader(contents: Contents) -> pa.RecordBatchReader:
    """`row_id`, then one column for each kept leaf. A tensor becomes nested lists."""
    types = {path: _column_type(contents, path) for path in contents.paths}
    fields = [(name_of(path), pa.large_string() if kind is None else kind) for path, kind in types.items()]
    id_name = "row_id" if ("row_id",) not in types else "dataset_row_id"
    schema = pa.schema([(id_name, pa.int64()), *fields])

    def blocks() -> Iterator[pa.RecordBatch]:
        start = 0
        while start < contents.num_rows:
            stop, size, columns = start, 0, {path: [] for path in types}  # type: ignore[var-annotated]
            while stop < min(start + _BLOCK_ROWS, contents.num_rows) and size < _BLOCK_BYTES:
                found = dict(contents.leaves(stop, contents.paths))
                for path, values in columns.items():
                    values.append(value := found.get(path))
                    size += _rough_bytes(value)
                stop += 1
            arrays = [_to_array(values, types[path]) for path, values in columns.items()]
            yield pa.record_batch([pa.array(contents.row_ids[start:stop], pa.int64()), *arrays], schema=schema)
            start = stop

    return pa.RecordBatchReader.from_batches(schema, blocks())


def _rough_bytes(value: Any) -> int:
    if torch.is_tensor(value):
        return value.nbytes
    return len(value) if isinstance(value, (str, bytes)) else 64


def _column_type(contents: Contents, path: Path) -> pa.DataType | None:
    """One type for all of a column's chunks, or `None` if there is none, and its values are written as JSON."""
    kinds = set()
    try:
        for chunk in contents.chunks:
            if path in chunk.columns and len(chunk.row_ids):
                cells = chunk.columns[path]
                sample = cells[0]
                is_uniform = (
                    cells.layout.levels is None if isinstance(cells, Ragged) else getattr(cells, "holds_tensors", False)
                )
                kinds.add(_to_array([sample] if is_uniform else _as_list(cells), ...).type)
        schemas = [pa.schema([("x", kind)]) for kind in kinds or [pa.null()]]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _ARROW_REFUSALS:
        return None


def _as_list(cells: Any) -> list[Any]:
    cells = loaded(cells)
    return [cells[row] for row in range(len(cells))]


def _to_array(values: list[Any], kind: Any) -> pa.Array:
    """With `...` for `kind`, the type is inferred."""
    if kind is None:
        return pa.array([None if value is None else _json(_plain(value), None) for value in values], pa.large_string())
    cells = as_cells(values)
    if not isinstance(cells, Ragged):
        return pa.array(list(map(_plain, values)), None if kind is ... else kind)
    flat = _exportable(cells.values)
    array = pa.array(flat.reshape(-1).numpy())
    if flat.ndim == 2:
        array = pa.FixedSizeListArray.from_arrays(array, 2)
    for lengths in reversed(cells.layout.as_levels()):
        array = pa.LargeListArray.from_arrays(offsets_of(lengths), array)
    return array if kind is ... else array.cast(kind)


def _exportable(tensor: torch.Tensor) -> torch.Tensor:
    """Narrow floats widen to float32, which holds them exactly. A complex number becomes a pair."""
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _plain(value: Any) -> Any:
    def convert(_: Path, leaf: Any) -> Any:
        return (
            _exportable(leaf).tolist() if torch.is_tensor(leaf) else leaf.tolist() if hasattr(leaf, "tolist") else leaf
        )

    return map_leaves(convert, value, split_except_numbers)


def _json(value: Any, lost: list[int] | None) -> str:
    """With `lost`, strict JSON: NaN and infinities become null, and are counted there."""

    def spell(other: Any) -> str:
        codec.dumps(other)  # Refuses what has no faithful text.
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    def finite(_: Path, leaf: Any) -> Any:
        if lost is None or not isinstance(leaf, float) or math.isfinite(leaf):
            return leaf
        lost[0] += 1
        return None

    try:
        text = json.dumps(value, default=spell, allow_nan=lost is None, ensure_ascii=False)
    except ValueError:
        text = json.dumps(map_leaves(finite, value), default=spell, ensure_ascii=False)
    return _KEPT_ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _write_parquet(reader: pa.RecordBatchReader, stream: Any) -> None:
    from pyarrow import parquet

    with parquet.ParquetWriter(stream, reader.schema) as writer:
        for block in reader:
            writer.write_batch(block)


def _rows(reader: pa.RecordBatchReader) -> Iterator[dict[str, Any]]:
    """A few rows at a time, since Python numbers take eight times the room."""
    for block in reader:
        step = max(len(block) * 2**20 // max(block.nbytes, 1), 1)
        for start in range(0, len(block), step):
            yield from block.slice(start, step).to_pylist()


def _write_json_lines(reader: pa.RecordBatchReader, stream: Any) -> None:
    lost = [0]
    for row in _rows(reader):
        stream.write(f"{_json(row, lost)}\n".encode())
    if lost[0]:
        warn(f"wrote {count(lost[0], 'NaN or infinite value')} as null, since JSON has no such numbers. Parquet has.")


def _write_csv(reader: pa.RecordBatchReader, stream: Any) -> None:
    def cell(value: Any) -> Any:
        if value is None or isinstance(value, (int, float)):
            return value
        text = value if isinstance(value, str) else _json(value, None)
        text = text if isinstance(value, (str, list, dict)) else json.loads(text)
        return f"'{text}" if _FORMULA.match(text) else text  # A spreadsheet would run it.

    text_stream = io.TextIOWrapper(stream, "utf-8", newline="")
    writer = csv.writer(text_stream)
    writer.writerow(map(cell, reader.schema.names))
    writer.writerows(map(cell, row.values()) for row in _rows(reader))
    text_stream.detach()


def write_arrow_stream(reader: pa.RecordBatchReader, stream: Any) -> None:
    with pa.ipc.new_stream(stream, reader.schema) as writer:
        for block in reader:
            writer.write_batch(block)


_WRITERS = {".parquet": _write_parquet, ".jsonl": _write_json_lines, ".csv": _write_csv}


def export(contents: Contents, file: FilePath, write: Any = None) -> None:
    """The file appears only when it is whole."""
    write = write or _WRITERS.get(file.suffix.lower())
    if write is None:
        raise BatchError(f"cannot tell a format from the name {file.name!r}. End it in one of {list(_WRITERS)}.")
    try:
        write_whole(file.parent, lambda stream: write(to_reader(contents), stream), lambda _: file.name)
    except OSError as error:
        raise BatchError(f"cannot write {file}: {error.strerror or error}.") from error
