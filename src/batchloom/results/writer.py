"""Writing shards on a thread of their own, while the model works."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from batchloom.core.errors import BatchError, option, phrase
from batchloom.results.chunk import Chunk
from batchloom.results.shard import Shard, Storable, by_layout

SHARD_BYTES = 32 * 2**20
# Rows wait for a shard at most this share of the time run so far, within these bounds. That is all a crash can lose.
_WAIT_SHARE, _SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 0.1, 30.0


class ShardWriter:
    """Holds at most about two shards' worth of rows: one being written, and one filling.

    Args:
        durable: Sync each shard, and write rows soon even if they fill none.
        on_first: Called on the writing thread, once the first shard is whole.
    """

    def __init__(
        self,
        folder: Path,
        run: str,
        numbers: Iterator[int],
        *,
        durable: bool,
        on_first: Callable[[], None] | None = None,
    ) -> None:
        self.on_first = on_first
        self.shards: list[Shard] = []
        self.rows_written = 0
        self._folder, self._run, self._numbers, self._durable = folder, run, numbers, durable
        self._waiting: list[Storable] = []
        self._waiting_bytes = 0
        self._started = self._oldest = time.monotonic()
        self._closing = False
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="batchloom-writer", daemon=True)
        self._thread.start()

    def add(self, chunk: Chunk) -> None:
        storable = Storable.of(chunk)
        with self._changed:
            self._changed.wait_for(lambda: self._waiting_bytes < SHARD_BYTES or self._failure is not None)
            self._raise_failure()
            if not self._waiting:
                self._oldest = time.monotonic()
            self._waiting.append(storable)
            self._waiting_bytes += storable.nbytes
            if len(self._waiting) == 1 or self._waiting_bytes >= SHARD_BYTES:
                self._changed.notify_all()

    def close(self) -> None:
        """Write what is waiting, and stop."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        self._raise_failure()

    def _raise_failure(self) -> None:
        if isinstance(self._failure, OSError):
            raise cannot_write(self._folder, self._failure, self._durable) from self._failure
        if self._failure is not None:
            raise self._failure

    def _seconds_until_due(self) -> float | None:
        if self._closing or self._waiting_bytes >= SHARD_BYTES:
            return 0
        if not self._waiting or not self._durable:
            return None
        wait = min(max(_WAIT_SHARE * (self._oldest - self._started), _SHORTEST_WAIT), _LONGEST_WAIT)
        return max(self._oldest + wait - time.monotonic(), 0)

    def _work(self) -> None:
        try:
            while self._write_next():
                pass
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _write_next(self) -> bool:
        with self._changed:
            while (seconds := self._seconds_until_due()) != 0:
                self._changed.wait(seconds)
            batches, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._changed.notify_all()
        for group in by_layout(batches):
            number = next(self._numbers)
            self.shards.append(Shard.write(self._folder, number, self._run, group, self._durable))
            self.rows_written += sum(len(batch.row_ids) for batch in group)
            if len(self.shards) == 1 and (on_first := self.on_first) is not None:
                on_first()
        return bool(batches)


def cannot_write(folder: Path, error: OSError, resumable: bool = True) -> BatchError:
    again = f"run {phrase('the same call')} again to resume"
    advice = f"Rows that were written are safe: make room or mend the cause, then {again}."
    if not resumable:
        advice = f"Large outputs go to this temporary folder. Pass {option('out')}, or set TMPDIR to a larger disk."
    return BatchError(f"cannot write results to {folder}: {error.strerror or error}. {advice}")
