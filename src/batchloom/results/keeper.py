"""Kept outputs without `out=`: in memory up to a limit, and past it in a temporary store."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from batchloom.core.codec import NotStorableError
from batchloom.results.chunk import Chunk, Contents, cell_bytes
from batchloom.results.writer import ShardWriter, cannot_write

DEFAULT_MEMORY_LIMIT = 2 * 2**30


class TemporaryFolder:
    """Removed when the last reference to it goes, or at exit."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="batchloom-"))
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not from a forked loader worker.
        shutil.rmtree(path, ignore_errors=True)


class Keeper:
    def __init__(self, memory_limit: int) -> None:
        self._memory_limit = memory_limit
        self._empty()

    def _empty(self) -> None:
        self._chunks: list[Chunk] = []
        self._room = self._memory_limit
        self._folder: TemporaryFolder | None = None
        self._writer: ShardWriter | None = None

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._room -= sum(map(cell_bytes, chunk.columns.values()))
        if self._room >= 0:
            return
        moving = 1 if self._writer else len(self._chunks)
        if self._writer is None:
            try:
                self._folder = TemporaryFolder()
            except OSError as error:
                raise cannot_write(Path(tempfile.gettempdir()), error, resumable=False) from error
            self._writer = ShardWriter(self._folder.path, "temporary", itertools.count(), durable=False)
        staying = []
        for _ in range(moving):
            chunk = self._chunks.pop()
            try:
                self._writer.add(chunk)
            except NotStorableError:  # The caller never asked for a disk, so such objects stay in memory.
                staying.append(chunk)
        self._chunks += staying

    def contents(self, num_rows: int | None) -> Contents:
        if self._writer is None:
            return Contents.of(self._chunks, num_rows)
        self._writer.close()
        contents = Contents.of([*self._chunks, *self._writer.shards], num_rows)
        contents.owned = self._folder
        return contents

    def discard(self) -> None:
        """Drop all rows, and remove their folder now: after a failure, a traceback would keep it alive."""
        writer, folder = self._writer, self._folder
        self._empty()
        if writer is not None and folder is not None:
            try:
                writer.close()
            finally:
                folder.remove()
