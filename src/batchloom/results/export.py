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

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching.reading import read_column
from batchloom.core import codec
from batchloom.core.errors import BatchError, count, option, warn
from batchloom.core.layout import Ints, offsets_of
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, map_leaves, name_of, split_except_numbers
from batchloom.results.chunk import Contents, as_cells, take_cells
from batchloom.results.reader import ColumnReader, as_list, blocks_of
from batchloom.results.shard import write_whole

_TYPED_ROWS = 8192
_SCALARS = frozenset({str, int, float, bool, type(None)})
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
# Lone surrogates have no UTF-8, and some readers take the others for line ends or terminal commands.
_KEPT_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_ARROW_REFUSALS = (pa.ArrowException, OverflowError, UnicodeEncodeError, TypeError)


def to_reader(contents: Contents) -> pa.RecordBatchReader:
    """`row_id`, then one column for each kept leaf. A tensor becomes nested lists."""
    readers = {path: ColumnReader(contents, path) for path in contents.paths}
    types = {path: _column_type(reader) for path, reader in readers.items()}
    fields = [(name_of(path), pa.large_string() if kind is None else kind) for path, kind in types.items()]
    id_name = "row_id" if ("row_id",) not in types else "dataset_row_id"
    schema = pa.schema([(id_name, pa.int64()), *fields])

    def block(rows: Ints) -> pa.RecordBatch:
        arrays = [_to_array(reader.take(rows), types[path]) for path, reader in readers.items()]
        return pa.record_batch([rows if contents.present is None else contents.present[rows], *arrays], schema=schema)

    return pa.RecordBatchReader.from_batches(schema, map(block, blocks_of(contents.num_rows, readers.values())))


def _column_type(reader: ColumnReader) -> pa.DataType | None:
    """One type for all of a column's chunks, or `None` if there is none, and its values are written as JSON."""
    kinds = set()
    try:
        for cells in filter(len, map(reader.cells, range(len(reader.parts)))):
            is_uniform = getattr(cells, "holds_tensors", isinstance(cells, Ragged))
            for start in range(0, 1 if is_uniform else len(cells), _TYPED_ROWS):
                rows = np.arange(start, min(start + _TYPED_ROWS, 1 if is_uniform else len(cells)))
                kinds.add(_to_array(take_cells(cells, rows), ...).type)
        schemas = [pa.schema([("x", kind)]) for kind in kinds or [pa.null()]]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _ARROW_REFUSALS:
        return None


def _to_array(cells: Ragged | list[Any], kind: Any) -> pa.Array:
    """With `...` for `kind`, the type is inferred."""
    if kind is None:
        texts = [None if value is None else _json(_plain(value), None) for value in as_list(cells)]
        return pa.array(texts, pa.large_string())
    if isinstance(cells, list) and not isinstance(joined := as_cells(cells), Ragged):
        values = cells if _SCALARS.issuperset(map(type, cells)) else list(map(_plain, cells))
        return pa.array(values, None if kind is ... else kind)
    ragged: Any = joined if isinstance(cells, list) else cells
    flat = _exportable(ragged.values)
    array = pa.array(flat.reshape(-1).numpy())
    if flat.ndim == 2:
        array = pa.FixedSizeListArray.from_arrays(array, 2)
    for lengths in reversed(ragged.layout.as_levels()):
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


def _spelled(other: Any) -> str:
    codec.dumps(other)  # Refuses what has no faithful text.
    return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)


_LENIENT, _STRICT = (json.JSONEncoder(default=_spelled, allow_nan=nan, ensure_ascii=False) for nan in (True, False))


def _json(value: Any, lost: list[int] | None) -> str:
    """With `lost`, strict JSON: NaN and infinities become null, and are counted there."""

    def finite(_: Path, leaf: Any) -> Any:
        if lost is None or not isinstance(leaf, float) or math.isfinite(leaf):
            return leaf
        lost[0] += 1
        return None

    try:
        text = (_LENIENT if lost is None else _STRICT).encode(value)
    except ValueError:
        text = _LENIENT.encode(map_leaves(finite, value))
    if text.isascii() and "\x7f" not in text:
        return text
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


def _write_npy(contents: Contents, stream: Any) -> None:
    path = _array_column(contents)
    reader, first = ColumnReader(contents, path), None
    for rows in blocks_of(contents.num_rows, [reader]):
        cells = reader.take(rows)
        if not isinstance(cells, Ragged) and (column := read_column(cells, exact=True)) and column.present is None:
            cells = column.ragged
        if not isinstance(cells, Ragged) or cells.layout.levels is not None:
            raise BatchError("a .npy file needs an array of numbers in every row. Export .parquet.", name_of(path))
        values, shapes = cells.values if cells.values.is_complex() else _exportable(cells.values), cells.layout.shapes
        if first is None:
            first = values.numpy().dtype, tuple(shapes[0].tolist())
            header = {"descr": first[0].str, "fortran_order": False, "shape": (contents.num_rows, *first[1])}
            np.lib.format.write_array_header_1_0(stream, header)
        if odd := [at for at, shape in enumerate(shapes.tolist()) if tuple(shape) != first[1]][:1]:
            problem = f"a .npy file needs one shape, but it is {tuple(shapes[odd[0]].tolist())} here and {first[1]}"
            raise BatchError(f"{problem} in the first row. Export .parquet.", name_of(path), rows[odd[0]])
        if values.numpy().dtype != first[0]:
            raise BatchError("a .npy file needs one dtype, but the rows have several. Export .parquet.", name_of(path))
        stream.write(values.contiguous().numpy().data)


def _array_column(contents: Contents) -> Path:
    if contents.present is not None or not contents.num_rows:
        raise BatchError("a .npy file has no row ids, so it takes the rows of a finished run. Export .parquet.")
    paths = contents.paths
    floats = [path for path, cell in contents.leaves(0, paths) if torch.is_tensor(cell) and cell.is_floating_point()]
    found = [("embedding",)] if ("embedding",) in paths else paths if len(paths) == 1 else floats
    if len(found) != 1:
        names = list(map(name_of, paths))
        raise BatchError(f"a .npy file holds one column, but the results have {names}. Choose with {option('column')}.")
    return found[0]


_WRITERS = {".parquet": _write_parquet, ".jsonl": _write_json_lines, ".csv": _write_csv}
_ARRAY = ".npy"


def export(contents: Contents, file: FilePath, write: Any = None) -> None:
    """The file appears only when it is whole."""
    write = write or _WRITERS.get(file.suffix.lower())
    if write is None and file.suffix.lower() != _ARRAY:
        raise BatchError(f"cannot tell a format from the name {file.name!r}. End it in one of {[*_WRITERS, _ARRAY]}.")

    def fill(stream: Any) -> None:
        write(to_reader(contents), stream) if write else _write_npy(contents, stream)

    try:
        write_whole(file.parent, fill, lambda _: file.name)
    except OSError as error:
        raise BatchError(f"cannot write {file}: {error.strerror or error}.") from error
