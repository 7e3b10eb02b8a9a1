"""The program that decodes Parquet and Arrow files for `columnar.py`, in a process of its own.

It takes one JSON request on each line of standard input, and answers with frames: a kind, a length and the bytes.
"""

from __future__ import annotations

import json
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchloom.cli.data import arrow_batches, limits
from batchloom.core.errors import BatchError

FRAME = struct.Struct("<cQ")
ROWS, END, ERROR = b"R", b".", b"!"


class _Parquet:
    def __init__(self, path: str, name: str) -> None:
        from pyarrow import parquet

        self._file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        self.schema, self._name, footer = self._file.schema_arrow, name, self._file.metadata
        # Each row group's rows, and what the footer says that they weigh.
        self._groups: list[tuple[int, int]] = []
        for group in map(footer.row_group, range(footer.num_row_groups)):
            columns = map(group.column, range(group.num_columns))
            size = sum(max(column.total_uncompressed_size, 8 * column.num_values) for column in columns)
            if size > 2 * limits.ROW_BYTES * group.num_rows > 0:
                raise arrow_batches.row_too_large(f"{name}, from row {sum(rows for rows, _ in self._groups) + 1}")
            self._groups.append((group.num_rows, size))
        if sum(rows for rows, _ in self._groups) != footer.num_rows or any(rows < 0 for rows, _ in self._groups):
            raise ValueError("its counts of rows disagree")

    def survey(self) -> tuple[int, int]:
        return sum(rows for rows, _ in self._groups), sum(size for _, size in self._groups)

    def batches(self, most_rows: int) -> Iterator[pa.RecordBatch]:
        for place, (rows, size) in enumerate(self._groups):
            step = max(min(most_rows, rows * limits.BLOCK_BYTES // max(size, 1)), 1)
            yield from self._file.iter_batches(step, [place], use_threads=False)


class _Arrow:
    def __init__(self, path: str, name: str) -> None:
        self._source = pa.memory_map(path)
        self._is_file = self._source.read_at(6, 0) == b"ARROW1"
        self.schema = self._open().schema

    def _open(self) -> Any:
        self._source.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return (pa.ipc.open_file if self._is_file else pa.ipc.open_stream)(self._source, options=options)

    def _stored(self) -> Iterator[pa.RecordBatch]:
        reader, size = self._open(), self._source.size()
        if self._is_file:
            yield from map(reader.get_batch, range(reader.num_record_batches))
            return
        yield from reader
        # pyarrow stops quietly in both cases, and rows would be lost.
        if self._source.tell() < size:
            raise ValueError("more follows the end of its stream")
        if self._source.read_at(8, size - 8) != b"\xff" * 4 + bytes(4):
            raise ValueError("its stream has no end")

    def survey(self) -> tuple[int, int]:
        return sum(batch.num_rows for batch in self._stored()), 0

    def batches(self, most_rows: int) -> Iterator[pa.RecordBatch]:
        for batch in self._stored():
            batch.validate(full=True)  # Before any slice of it is taken.
            yield from (batch.slice(start, most_rows) for start in range(0, len(batch), most_rows))


def _answer(path: str, name: str, format: str, most_rows: int | None = None) -> Iterator[tuple[bytes, Any]]:
    """The file's rows or, without `most_rows`, what is known of it without them."""
    source = (_Parquet if format == "parquet" else _Arrow)(path, name)
    schema, file_size = arrow_batches.plain_schema(source.schema, name), Path(path).stat().st_size

    def check_size(rows: int, size: int) -> None:
        for amount, limit, unit in (rows, limits.COLUMNAR_ROWS, "rows"), (size, limits.COLUMNAR_BYTES, "bytes"):
            if amount > limits.allowed(limit, file_size):
                raise BatchError(
                    f"{name} unpacks from {file_size:,} bytes to {amount:,} {unit}, which is past the limit. "
                    "If you trust it, split it into several files."
                )

    if most_rows is None:
        rows, size = source.survey()
        check_size(rows, size)
        facts = {"columns": schema.names, "rows": rows, "class_names": arrow_batches.class_names(source.schema)}
        yield END, json.dumps(facts).encode()
        return
    sent, total = 0, 0
    # A long text that many rows share is stored once, so only decoding shows that fewer rows must be taken at a time.
    for step in dict.fromkeys([most_rows, min(most_rows, 64), 1]):
        with suppress(MemoryError):
            seen = 0
            for batch in source.batches(step):
                batch.validate(full=format == "parquet")
                batch, seen = batch.slice(min(max(sent - seen, 0), len(batch))), seen + len(batch)
                for piece, size in arrow_batches.pieces(arrow_batches.as_plain(batch, schema), name, sent):
                    check_size(sent + len(piece), total + size)
                    yield ROWS, _to_bytes(piece)
                    sent, total = sent + len(piece), total + size
            yield END, b""
            return
    raise MemoryError


def _to_bytes(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _send(kind: bytes, payload: Any) -> None:
    sys.stdout.buffer.writelines([FRAME.pack(kind, len(payload)), payload])
    sys.stdout.buffer.flush()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command, which then ends this process.
    with suppress(ImportError, ValueError, OSError):  # Not every system has these limits.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (limits.DECODER_MEMORY, limits.DECODER_MEMORY))
    _send(END, b"")
    for request in map(json.loads, sys.stdin):
        name, format_ = request["name"], request["format"].capitalize()
        try:
            for frame in _answer(**request):
                _send(*frame)
            continue
        except BatchError as error:
            problem = str(error)
        except MemoryError:
            problem = (
                f"{name}: a piece of it takes more than {limits.DECODER_MEMORY:,} bytes to decode, which is the limit. "
                "If it is not damaged, save it again in smaller batches."
            )
        except Exception as error:  # Damage shows as errors of many types.
            cause = " ".join(str(error).split())[:200]
            problem = f"{name} is not a whole {format_} file ({cause}). Fetch or save it again, or set --format."
        _send(ERROR, json.dumps(problem).encode())
