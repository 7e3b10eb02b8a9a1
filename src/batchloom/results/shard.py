"""A shard: one immutable Arrow file whose name holds its checksum."""

from __future__ import annotations

import errno
import json
import os
import re
import threading
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path as FilePath
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints
from batchloom.core.tree import Path, name_of
from batchloom.results import soundness
from batchloom.results.chunk import Chunk, StoredCells
from batchloom.results.columns import StoredType, from_arrow, make_storable, to_arrow
from batchloom.results.soundness import DamageError, damage_in

SHARD_NAME = re.compile(r"shard-[0-9]{6,18}-[0-9a-f]{8}\.arrow")
TEMPORARY_NAME = re.compile(r"writing-[0-9a-f]{32}\.tmp")
LONG_ARRAYS = pa.ipc.IpcWriteOptions(allow_64bit=True)
# Linux gives a process 65,530 memory maps. So small files are read, and past this many shards the earliest are let go.
_MAP_FROM_BYTES, _MOST_OPEN = 2**15, 16384


class Storable(NamedTuple):
    """A chunk that is ready to be written. Chunks of one `layout` can share a shard."""

    row_ids: Ints
    layout: tuple[tuple[Path, StoredType], ...]
    parts: list[Any]
    notes: dict[str, Any]

    @classmethod
    def of(cls, chunk: Chunk) -> Storable:
        layout, parts = [], []
        for path, cells in chunk.columns.items():
            try:
                kind, part = make_storable(cells)
            except BatchError as error:
                error.field = name_of(path)
                raise
            layout.append((path, kind))
            parts.append(part)
        return cls(chunk.row_ids, tuple(layout), parts, chunk.notes)

    @property
    def nbytes(self) -> int:
        # Each batch also costs its objects and its notes, which counts when its rows are tiny.
        return 1024 + self.row_ids.nbytes + sum(int(part.nbytes) for part in self.parts)


def checksum(file: FilePath) -> str:
    value = 0
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(2**20):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


@contextmanager
def unless_unsupported(*also: int) -> Iterator[None]:
    """Around a safeguard that network and FUSE file systems may lack. A disk that fails or is full still raises."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, *also):
            raise


@contextmanager
def temporary_file(folder: FilePath) -> Iterator[FilePath]:
    file = folder / f"writing-{uuid.uuid4().hex}.tmp"
    try:
        yield file
    finally:
        file.unlink(missing_ok=True)


def write_whole(
    folder: FilePath, write: Callable[[Any], Any], name: Callable[[FilePath], str], sync: bool = True
) -> FilePath:
    """Write, sync and rename, so that a crash leaves the whole file or none of it."""
    with temporary_file(folder) as file:
        with file.open("wb") as stream:
            write(stream)
            stream.flush()
            if sync:
                with unless_unsupported():
                    os.fsync(stream.fileno())
        final = file.replace(folder / name(file))
    if sync and os.name == "posix":
        with unless_unsupported(errno.EACCES, errno.EBADF):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    return final


def write_table(folder: FilePath, stem: str, table: pa.RecordBatch, sync: bool = True) -> FilePath:
    def write(stream: Any) -> None:
        with pa.ipc.new_file(stream, table.schema, options=LONG_ARRAYS) as writer:
            writer.write_batch(table)

    return write_whole(folder, write, lambda file: f"{stem}-{checksum(file)}.arrow", sync)


def read_table(file: FilePath, verify: bool = True) -> pa.RecordBatch:
    """The table of a file from `write_table`. Arrow never parses a byte that the checksum has not covered."""
    with damage_in(file):
        if not file.is_file():  # To open a pipe would wait for ever.
            raise DamageError.of(file, "missing")
        if verify and checksum(file) != file.stem[-8:]:
            raise DamageError.of(file, "damaged: it is cut short or its bytes have changed")
        with (pa.OSFile if file.stat().st_size < _MAP_FROM_BYTES else pa.memory_map)(str(file)) as opened:
            data = opened.read_buffer()
        return soundness.only_batch(data) if verify else pa.ipc.open_file(data).get_batch(0)


class Shard:
    """A shard on disk, which is mapped and verified when it is first read. `check` is then given its row ids."""

    _open: ClassVar[weakref.WeakKeyDictionary[Shard, None]] = weakref.WeakKeyDictionary()
    _open_lock = threading.RLock()

    def __init__(self, file: FilePath, verified: bool = False, check: Callable[[Ints], None] | None = None) -> None:
        self.file, self._verified, self._check = file, verified, check

    @classmethod
    def write(cls, folder: FilePath, number: int, run: str, batches: Sequence[Storable], sync: bool) -> Shard:
        return cls(write_table(folder, f"shard-{number:06d}", to_table(batches, run), sync), verified=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.file, False, self._check)

    @cached_property
    def table(self) -> pa.RecordBatch:
        table = read_table(self.file, verify=not self._verified)
        with damage_in(self.file):
            if not self._verified:
                soundness.check_shard(table)
            if self._check is not None:
                self._check(table[0].to_numpy())
        self._verified = True
        with self._open_lock:
            self._open[self] = None
            if len(self._open) > _MOST_OPEN:
                next(iter(self._open)).close()
        return table

    def close(self) -> None:
        """Its pages leave the process once no values refer to them. It opens again when it is next read."""
        with self._open_lock:
            self._open.pop(self, None)
            for name in ("table", "columns"):
                vars(self).pop(name, None)

    @cached_property
    def columns(self) -> dict[Path, StoredCells]:
        return from_arrow(self.table, str(self.file))

    @cached_property
    def row_ids(self) -> Ints:
        return np.array(self.table[0].to_numpy())  # A view would keep the file mapped.

    @property
    def run(self) -> str:
        return str((self.table.schema.metadata or {}).get(b"run", b"").decode())


def by_layout(batches: Iterable[Storable]) -> list[list[Storable]]:
    groups: dict[Any, list[Storable]] = {}
    for batch in batches:
        groups.setdefault(batch.layout, []).append(batch)
    return list(groups.values())


def to_table(batches: Sequence[Storable], run: str) -> pa.RecordBatch:
    pairs = [(pa.field("row_id", pa.int64()), pa.array(np.concatenate([batch.row_ids for batch in batches])))]
    for place, (path, kind) in enumerate(batches[0].layout):
        pairs += to_arrow(path, kind, [batch.parts[place] for batch in batches])
    notes = json.dumps([{**batch.notes, "rows": len(batch.row_ids)} for batch in batches])
    schema = pa.schema([field for field, _ in pairs], metadata={"run": run, "batches": notes})
    return pa.record_batch([array for _, array in pairs], schema=schema)


def batches_in(table: pa.RecordBatch) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Where each batch starts and stops among the table's rows, and its notes."""
    start = 0
    for notes in json.loads(table.schema.metadata[b"batches"]):
        yield start, start + notes["rows"], notes
        start += notes["rows"]
