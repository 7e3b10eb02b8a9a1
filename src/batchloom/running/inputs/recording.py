"""Data that can be read only once, set aside in case its rows must be computed again."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch

from batchloom.batching.reading import ARROW_TABLES
from batchloom.core.errors import BatchError, option
from batchloom.loading.plan import STREAM_WINDOW_ROWS
from batchloom.loading.sources import Stream, as_items
from batchloom.loading.windows import WINDOW_BYTES, read_window

MOST_BYTES = 256 * 2**20


class Recording:
    """Items in the order they came. They stay in memory until `spill` moves them to a file without a name."""

    def __init__(self) -> None:
        self._held: list[Any] = []
        self._file: IO[bytes] | None = None
        self._ends = [0]
        self._is_whole = True

    def add(self, item: Any) -> None:
        if self._is_whole:
            self._held.append(item)

    def spill(self) -> None:
        try:
            for item in self._held:
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                self._file.seek(self._ends[-1])
                _Pickler(self._file, pickle.HIGHEST_PROTOCOL).dump(item)
                self._ends.append(self._file.tell())
                if self._ends[-1] > MOST_BYTES:
                    self._is_whole = False
                    break
        except Exception:  # A full disk, or rows that cannot be pickled. The run will seldom need them.
            self._is_whole = False
        self._held = []

    def __iter__(self) -> Iterator[Any]:
        if not self._is_whole:
            raise BatchError(
                "batching changes the results, so the rows so far must be computed again. But they came from a stream, "
                f"and more than {MOST_BYTES // 2**20} MiB of them, or objects that cannot be pickled, are not set "
                f"aside. Run again with {option('batch_size', 1)}, or pass a dataset that has a length."
            )
        return self._replay(self._ends[:-1], list(self._held))

    def _replay(self, starts: list[int], held: list[Any]) -> Iterator[Any]:
        for start in starts:
            assert self._file is not None
            self._file.seek(start)
            yield pickle.load(self._file)
        yield from held


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A slice would be pickled with all that it was cut from."""
        if type(value) is torch.Tensor and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[no-untyped-call]
        return value.take(np.arange(len(value))).__reduce__() if isinstance(value, ARROW_TABLES) else NotImplemented


class RecordedStream:
    """A stream that starts from its first row each time: what has been read comes from the recording."""

    def __init__(self, stream: Stream, recording: Recording) -> None:
        self._reader, self._recording, self._is_started = stream.open(), recording, False

    def __iter__(self) -> Iterator[Any]:
        for rows in self._recording if self._is_started else ():
            yield from as_items(rows)
        self._is_started = True
        while len(block := read_window(self._reader, STREAM_WINDOW_ROWS, WINDOW_BYTES // 4)):
            self._recording.add(block.data)
            yield from as_items(block.data)
