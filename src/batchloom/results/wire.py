"""Chunks as bytes, to cross the network in the form that shards have on disk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from batchloom.results.chunk import Chunk
from batchloom.results.columns import from_arrow
from batchloom.results.shard import LONG_ARRAYS, Storable, batches_in, by_layout, to_table


def to_bytes(chunks: Sequence[Chunk]) -> Any:
    sink = pa.BufferOutputStream()
    for group in by_layout(map(Storable.of, chunks)):
        table = to_table(group, run="")
        with pa.ipc.new_stream(sink, table.schema, options=LONG_ARRAYS) as writer:
            writer.write_batch(table)
    return sink.getvalue()


def from_bytes(payload: Any) -> Iterator[Chunk]:
    source = pa.BufferReader(pa.py_buffer(payload.copy()))  # The copy is aligned, as Arrow wants.
    while source.tell() < len(payload):
        (table,) = pa.ipc.open_stream(source)
        columns, ids = from_arrow(table), table[0].to_numpy()
        for start, stop, notes in batches_in(table):
            yield Chunk(
                ids[start:stop].copy(), {path: cells.load(start, stop) for path, cells in columns.items()}, notes
            )
