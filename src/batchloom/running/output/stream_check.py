"""Checking that a stream replays as it did for the stored rows."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints
from batchloom.loading.digest import BLOCK_ROWS, digest_rows, short_hex
from batchloom.loading.plan import STREAM_WINDOW_ROWS
from batchloom.loading.sources import Stream, as_items
from batchloom.running.output.fingerprint import another_evaluation

_PARTS = "parts/"


class StreamCheck:
    """A stream's rows, passed on once each block's digest has matched the one that earlier runs stored."""

    def __init__(
        self, stream: Stream, notes: Iterable[Mapping[str, Any]], rows: int | None, folder: Path, part: int | None
    ) -> None:
        """`rows` is the stream's length, if a run has finished. `part` is this rank, if the stream is its own."""
        self._stream, self._rows, self._folder = stream, rows if part is None else None, folder
        self._prefix = "" if part is None else f"{part}/"
        kinds = (self._prefix, _PARTS)
        stored = {key: digest for batch in notes for key, digest in batch["stream"].items() if key.startswith(kinds)}
        self._parts = {key: stored.pop(key) for key in list(stored) if key.startswith(_PARTS)}
        self._digests = {int(key.removeprefix(self._prefix)): digest for key, digest in stored.items()}
        self._window: dict[str, str] = {}
        self._blocks_read = 0

    def __iter__(self) -> Iterator[Any]:
        reader, start, self._blocks_read = self._stream.open(), 0, 0
        while len(held := reader.read(BLOCK_ROWS)):
            digest = digest_rows(held.data)
            if self._digests.setdefault(start // BLOCK_ROWS, digest) != digest:
                raise self._differs(f"between rows {start} and {start + BLOCK_ROWS - 1}")
            start, self._blocks_read = start + len(held), self._blocks_read + 1
            if self._rows is not None and start > self._rows:
                raise self._differs(f"in having more than {self._rows} rows")
            yield from as_items(held.data)
        if start <= max(self._digests, default=-1) * BLOCK_ROWS or start < (self._rows or 0):
            raise self._differs(f"in ending after {start} rows")

    def check_parts(self, start: int, counts: Ints) -> None:
        """Rows are numbered by turns, so their ids also depend on how many rows the other ranks have in the window."""
        key, digest = f"{_PARTS}{start}", short_hex(hashlib.sha256(counts.astype("<i8").tobytes()))
        if self._parts.get(key, digest) != digest:
            raise self._differs(f"in how many rows each rank has, from row {start} on")
        self._window = {key: digest}

    def _differs(self, how: str) -> BatchError:
        advice = "A stream must give the same rows in the same order each time."
        return another_evaluation(self._folder, f": the data differs {how}. {advice}")

    def digests_for(self, row_ids: Ints) -> dict[str, str]:
        blocks = np.unique(row_ids // BLOCK_ROWS).tolist()
        if self._prefix:  # The ids are not places in this stream, but the rows are among its last window's.
            blocks = range(max(self._blocks_read - STREAM_WINDOW_ROWS // BLOCK_ROWS, 0), self._blocks_read)
        return {f"{self._prefix}{block}": self._digests[block] for block in blocks} | self._window
