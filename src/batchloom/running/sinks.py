"""Where an evaluation's finished batches go: into memory, or into a folder from which it can resume."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from batchloom.core.errors import BatchError, count, warn
from batchloom.core.layout import Bools
from batchloom.loading.sources import Stream
from batchloom.results.chunk import PREDICTIONS, Chunk, Contents, StoredCells, cell_bytes, is_hidden
from batchloom.results.keeper import Keeper
from batchloom.results.results import Results
from batchloom.results.shard import Shard
from batchloom.results.store import Store
from batchloom.results.writer import ShardWriter, cannot_write
from batchloom.running.fingerprint import StreamCheck, compare
from batchloom.running.metrics import Metrics, Scores
from batchloom.running.run import Run
from batchloom.running.tally import Tally

_LARGE_SCORES_BYTES_A_ROW = 2**20


class InMemory:
    done: Bools | None = None

    def __init__(self, metrics: Metrics, memory_limit: int) -> None:
        self._metrics, self._keeper, self._tally = metrics, Keeper(memory_limit), Tally()

    def __enter__(self) -> None:
        pass

    def add(self, chunk: Chunk) -> None:
        self._tally.add(chunk.notes["tally"])
        if "scores" in chunk.notes:
            self._metrics.update(Scores.read(chunk.columns, chunk.notes))
        if kept := {path: cells for path, cells in chunk.columns.items() if not is_hidden(path)}:
            self._keeper.add(Chunk(chunk.row_ids, kept))

    def collect(self) -> tuple[Contents, Tally, Metrics]:
        return self._keeper.contents(self._tally.rows), self._tally, self._metrics

    def finish(self, contents: Contents, results: Results) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            with suppress(BatchError):
                self._keeper.discard()


class OnDisk:
    """The totals and metrics are always made from the shards, so an interruption cannot change them."""

    done: Bools | None = None

    def __init__(
        self, folder: Path, overwrite: bool, metrics: Metrics, run: Run, fingerprint: Callable[[], dict[str, Any]]
    ) -> None:
        self._folder, self._overwrite, self._metrics = folder, overwrite, metrics
        self._run, self._fingerprint = run, fingerprint
        self._stream: StreamCheck | None = None
        self._tried_metrics = False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self._folder, error) from error

    def __enter__(self) -> None:
        with self._writing():
            store = self._store = Store(self._folder, self._overwrite)
        try:
            ours = self._fingerprint()
            with self._writing():
                store.begin(ours, lambda theirs: compare(theirs, ours, self._folder))
            if store.shards:
                self.done = np.zeros(max(shard.row_ids.max() for shard in store.shards) + 1, bool)
                for shard in store.shards:
                    self.done[shard.row_ids] = True
            if isinstance(self._run.source, Stream):
                notes = (notes for shard in store.shards for _, _, notes in shard.batches())
                self._stream = StreamCheck(self._run.source, notes, store.manifest.rows, self._folder)
                self._run.plan.source = Stream(self._stream)
        except BaseException:
            store.release()
            raise
        self._writer = ShardWriter(self._folder, store.manifest.run, store.next_number, durable=True)

    def add(self, chunk: Chunk) -> None:
        if "scores" in chunk.notes and not self._tried_metrics:
            # A metric that does not suit the outputs should fail now, not when the last row is done.
            self._tried_metrics = True
            self._metrics.fresh().update(Scores.read(chunk.columns, chunk.notes))
            if (size := cell_bytes(chunk.columns[PREDICTIONS]) // len(chunk.row_ids)) > _LARGE_SCORES_BYTES_A_ROW:
                warn(
                    f"the metrics' predictions are stored for resuming, and take {size / 2**20:.0f} MiB a row. "
                    "If they need less, reduce them with predictions=, for example to the argmax."
                )
        if self._stream is not None:
            chunk.notes["stream"] = self._stream.digests_for(chunk.row_ids)
        self._writer.add(chunk)

    def _shards(self) -> list[Shard]:
        return [*self._store.shards, *self._writer.shards]

    def collect(self) -> tuple[Contents, Tally, Metrics]:
        self._writer.close()
        tally, scored = Tally(), []
        for shard in self._shards():
            for start, stop, notes in shard.batches():
                tally.add(notes["tally"])
                if "scores" in notes:
                    scored.append(
                        (int(shard.row_ids[start:stop].min()), shard, start, stop, {"scores": notes["scores"]})
                    )
        for _, shard, start, stop, notes in sorted(scored, key=lambda batch: batch[0]):
            stored = ((path, cells) for path, cells in shard.columns.items() if is_hidden(path))
            columns = {path: cells.load(start, stop) for path, cells in stored if isinstance(cells, StoredCells)}
            self._metrics.update(Scores.read(columns, notes))
        return Contents.of(self._shards(), tally.rows), tally, self._metrics

    def finish(self, contents: Contents, results: Results) -> None:
        results.stats["resumed_rows"] = 0 if self.done is None else int(self.done.sum())
        with self._writing():
            self._store.finish(self._shards(), contents, results.metrics, results.stats)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with suppress(BatchError):  # `add` or `collect` has raised it already, unless another error came first.
                self._writer.close()
        finally:
            self._store.release()
        if isinstance(error, KeyboardInterrupt):
            rows = self._writer.rows_written + (0 if self.done is None else int(self.done.sum()))
            error.args = (f"{self._folder} holds {count(rows, 'finished row')}. Run the same call again to resume.",)


Sink = InMemory | OnDisk
