"""Parquet and Arrow files, read by pyarrow.

No look at a footer can promise that the pages will not crash the decoder or unpack to terabytes. So each file is first
read through in a second process, whose memory is capped, and either fault becomes a message.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from batchloom.cli.data.files import DataFile, allowed
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import BLOCK_ROWS, Block, Part, block_rows, check_columns, too_deep
from batchloom.core.errors import BatchError
from batchloom.core.tree import MAX_DEPTH

ROW_BYTES = 2**26
BLOCK_BYTES = 2**24
COLUMNAR_BYTES = (2**34, 1000)
COLUMNAR_ROWS = (2**24, 1000)
DECODER_MEMORY = 2**31


def read(file: DataFile, dialect: Dialect) -> Part:
    file = DataFile.temporary(file.name, file.chunks()) if file.is_gzip else file  # pyarrow starts at a file's end.
    source = _Parquet(file) if dialect.format == "parquet" else _Arrow(file)
    try:
        with ProcessPoolExecutor(1, initializer=_confine) as pool:
            rows, step = pool.submit(_read_through, source).result()
    except BrokenExecutor:
        raise BatchError(f"{file.name} is damaged or too large: decoding it crashed. Fetch or save it again.") from None
    schema = source.schema()

    def blocks(most_rows: int) -> Iterator[Block]:
        file.check_unchanged()
        for block in blocks_of(source.batches(min(most_rows, step)), schema, file.name):
            yield block
            file.check_unchanged()

    return Part(file.name, schema.names, rows, blocks, class_names(schema))


class _Parquet:
    title = "Parquet"

    def __init__(self, file: DataFile) -> None:
        self.file = file

    def _open(self) -> parquet.ParquetFile:
        return parquet.ParquetFile(self.file.path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)

    def schema(self) -> pa.Schema:
        return self._open().schema_arrow

    def batches(self, most_rows: int, validate: bool = False) -> Iterator[pa.RecordBatch]:
        reader, rows = self._open(), 0
        groups = [reader.metadata.row_group(place) for place in range(reader.num_row_groups)]
        chunks = (map(group.column, range(group.num_columns)) for group in groups)
        sizes = [sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in group) for group in chunks]
        _check_size(self.file, reader.metadata.num_rows, sum(sizes))
        for place, (group, size) in enumerate(zip(groups, sizes, strict=True)):
            if size > 2 * ROW_BYTES * group.num_rows > 0:
                raise _row_too_large(f"{self.file.name}, from row {rows + 1}")
            step = max(min(most_rows, group.num_rows * BLOCK_BYTES // max(size, 1)), 1)
            for batch in reader.iter_batches(step, [place], use_threads=False):
                batch.validate(full=validate)
                rows += len(batch)
                yield batch
        if rows != reader.metadata.num_rows:
            raise ValueError("it does not have the rows that it lists")


class _Arrow:
    title = "Arrow"

    def __init__(self, file: DataFile) -> None:
        self.file, self._is_stream = file, not file.first_bytes.startswith(b"ARROW1")

    def _open(self, source: pa.NativeFile) -> Any:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(source, options=options)

    def schema(self) -> pa.Schema:
        return self._open(pa.memory_map(str(self.file.path))).schema

    def batches(self, most_rows: int, validate: bool = False) -> Iterator[pa.RecordBatch]:
        reader = self._open(source := pa.memory_map(str(self.file.path)))
        for batch in reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            _check_size(self.file, batch.num_rows, 0)
            batch.validate(full=validate)  # Before any slice of it is taken.
            yield from (batch.slice(start, most_rows) for start in range(0, len(batch), most_rows))
        # pyarrow stops quietly in both cases, and rows would be lost.
        if self._is_stream and source.tell() < source.size():
            raise ValueError("more follows the end of its stream")
        if self._is_stream and source.read_at(8, source.size() - 8) != b"\xff" * 4 + bytes(4):
            raise ValueError("its stream has no end")


def _confine() -> None:
    """Cap this process's memory, and end it with the command: an idle worker would outlive one that is killed."""

    def follow_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    pa.set_memory_pool(pa.system_memory_pool())  # Arrow's own pools reserve far more address space than they use.
    with suppress(ImportError, ValueError, OSError):  # The memory limit can be set on Linux only.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (inherited + DECODER_MEMORY,) * 2)


def _read_through(source: _Parquet | _Arrow) -> tuple[int, int]:
    """The number of rows, and how many of them can be decoded at a time."""
    name = source.file.name
    # A long text that many rows share is stored once, so only decoding shows that fewer rows must be taken at a time.
    for step in (BLOCK_ROWS, 64, 1):
        try:
            rows, size, schema = 0, 0, source.schema()
            step = min(step, block_rows(len(schema)))
            for block in blocks_of(source.batches(step, validate=True), schema, name):
                rows, size = rows + len(block), size + block.arrow.nbytes  # type: ignore[union-attr]
                _check_size(source.file, rows, size)
            return rows, step
        except MemoryError:
            continue
        except BatchError:
            raise
        except Exception as error:  # Damage shows as errors of many types.
            cause = " ".join(str(error).split())[:200]
            raise BatchError(
                f"{name} is not a whole {source.title} file ({cause}). Fetch or save it again, or set --format."
            ) from None
    raise BatchError(
        f"{name}: a piece of it takes more than {DECODER_MEMORY:,} bytes to decode, which is the limit. "
        "If it is not damaged, save it again in smaller batches."
    )


def _check_size(file: DataFile, rows: int, size: int) -> None:
    for amount, limit, unit in (rows, COLUMNAR_ROWS, "rows"), (size, COLUMNAR_BYTES, "bytes"):
        if amount > allowed(limit, file.size):
            raise BatchError(
                f"{file.name} unpacks from {file.size:,} bytes to {amount:,} {unit}, which is past the limit. "
                "If you trust it, split it into several files."
            )


def blocks_of(batches: Iterable[pa.RecordBatch], schema: pa.Schema, name: str) -> Iterator[Block]:
    """The rows in plain types, and in blocks of a bounded size."""
    schema, start = plain_schema(schema, name), 0
    for batch in batches:
        # Not `batch.cast`, which breaks a list of nulls even if its type stays the same.
        pairs = zip(batch.columns, schema.types, strict=True)
        arrays = [array if array.type == kind else array.cast(kind) for array, kind in pairs]
        waiting = [pa.record_batch(arrays, schema=schema)]
        while waiting:
            size = sum(map(_weight, (piece := waiting.pop()).columns))
            if size > BLOCK_BYTES and len(piece) > 1:
                waiting += piece.slice(len(piece) // 2), piece.slice(0, len(piece) // 2)
            elif size > ROW_BYTES:
                raise _row_too_large(f"{name}, row {start + 1}")
            elif len(piece):
                yield Block(name, "row", range(start + 1, start + len(piece) + 1), arrow=pa.table(piece))
                start += len(piece)


def plain_schema(schema: pa.Schema, name: str) -> pa.Schema:
    """The schema without dictionaries and views, in which a few bytes can stand for very many."""
    check_columns(len(schema), name)
    if repeated := [column for column, times in Counter(schema.names).items() if times > 1]:
        raise BatchError(f"{name}: two columns are named {repeated[0][:40]!r}. Rename one.")
    return pa.schema([(field.name, _plain(field.type, f"{name}, column {field.name!r}", 1)) for field in schema])


def _plain(kind: pa.DataType, where: str, depth: int) -> pa.DataType:
    def child(field: pa.Field) -> pa.Field:
        if depth >= MAX_DEPTH:
            raise too_deep(where)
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


def _row_too_large(where: str) -> BatchError:
    return BatchError(f"{where}: a row has more than {ROW_BYTES:,} bytes, which is the limit. Split it.")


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
