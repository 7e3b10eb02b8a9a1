"""Where an evaluation's finished batches go: into memory, or into a folder from which it can resume."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from batchloom.core.errors import BatchError, count, warn
from batchloom.core.layout import Bools
from batchloom.distributed.lockstep import Lockstep
from batchloom.loading.sources import Stream
from batchloom.results import wire
from batchloom.results.chunk import PREDICTIONS, Chunk, Contents, cell_bytes, is_hidden
from batchloom.results.keeper import Keeper
from batchloom.results.results import Results
from batchloom.results.shard import Shard, batches_in, temporary_file
from batchloom.results.store import Store
from batchloom.results.writer import ShardWriter, cannot_write
from batchloom.running.fingerprint import compare
from batchloom.running.metrics import Metrics
from batchloom.running.run import Run
from batchloom.running.scores import Scores
from batchloom.running.stream_check import StreamCheck
from batchloom.running.tally import Tally

_EXCHANGE_BYTES = 128 * 2**20
_LARGE_SCORES_BYTES_A_ROW = 2**20


class InMemory:
    done: Bools | None = None

    def __init__(self, metrics: Metrics, keeper: Keeper, lockstep: Lockstep) -> None:
        self._metrics, self._keeper, self._tally = metrics, keeper, Tally()
        self._lockstep, self._unsent = lockstep, deque[Chunk]()
        self._merges = lockstep.ranks.size > 1 and metrics.merge

    def __enter__(self) -> None:
        pass

    def add(self, chunk: Chunk) -> None:
        if self._lockstep.ranks.size == 1:
            self._take(chunk)
        else:
            self._unsent.append(self._scored(chunk) if self._merges else chunk)

    def end_window(self) -> None:
        """Every rank takes every chunk, in one order, so all come to the same totals, metrics and results."""
        while any(self._lockstep.share(bool(self._unsent))):
            sending, size = [], 0
            while self._unsent and size < _EXCHANGE_BYTES // self._lockstep.ranks.size:
                sending.append(self._unsent.popleft())
                size += sum(map(cell_bytes, sending[-1].columns.values()))
            for payload in self._lockstep.exchange([wire.to_bytes(sending)]):
                for chunk in wire.from_bytes(payload):
                    self._take(chunk)

    def _scored(self, chunk: Chunk) -> Chunk:
        """Feed the metrics, and leave out what only they need."""
        if "scores" in chunk.notes:
            self._metrics.update(Scores.read(chunk.columns, chunk.notes))
        kept = {path: cells for path, cells in chunk.columns.items() if not is_hidden(path)}
        return Chunk(chunk.row_ids, kept, {"tally": chunk.notes["tally"]})

    def _take(self, chunk: Chunk) -> None:
        self._tally.add(chunk.notes["tally"])
        if kept := self._scored(chunk).columns:
            self._keeper.add(Chunk(chunk.row_ids, kept))

    def collect(self) -> tuple[Contents, Tally, Metrics]:
        if self._merges:
            self._metrics.join(self._lockstep.share, self._lockstep.ranks.rank)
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
        self,
        folder: Path,
        overwrite: bool,
        metrics: Metrics,
        lockstep: Lockstep,
        fingerprint: Callable[[], dict[str, Any]],
        run: Run | None,
    ) -> None:
        """Without a `run`, whose rows could be passed over, the folder's earlier results are refused."""
        self._folder, self._overwrite, self._metrics = folder, overwrite, metrics
        self._lockstep, self._run, self._fingerprint = lockstep, run, fingerprint
        self._stream: StreamCheck | None = None
        self._store: Store | None = None
        self._tried_metrics = False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self._folder, error) from error

    def __enter__(self) -> None:
        lockstep = self._lockstep
        try:
            with self._writing():
                self._store = None if lockstep.ranks.rank else Store(self._folder, self._overwrite)
            self._require_one_folder()
            ours, begun = self._fingerprint(), None
            if self._store is not None:
                with self._writing():
                    self._store.begin(ours, lambda theirs: self._compare(theirs, ours))
                manifest = self._store.manifest
                begun = [
                    manifest.run,
                    manifest.rows,
                    self._store.next_number,
                    [s.file.name for s in self._store.shards],
                ]
            run_name, self._rows_before, first_number, names = lockstep.share(begun)[0]
            self._shards = self._named(names)
            if self._shards:
                self.done = np.zeros(max(shard.row_ids.max() for shard in self._shards) + 1, bool)
                for shard in self._shards:
                    self.done[shard.row_ids] = True
            if self._run is not None and isinstance(self._run.source, Stream):
                notes = (notes for shard in self._shards for _, _, notes in batches_in(shard.table))
                part = lockstep.ranks.rank if self._run.sharded else None
                self._stream = StreamCheck(self._run.source, notes, self._rows_before, self._folder, part)
                self._run.plan.source = Stream(self._stream)
        except BaseException:
            self._release()
            raise
        numbers = itertools.count(first_number + lockstep.ranks.rank, lockstep.ranks.size)
        self._writer = ShardWriter(self._folder, run_name, numbers, durable=True)

    def _compare(self, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
        if self._run is None:
            raise BatchError(f"{self._folder} holds results already. Choose another folder, or pass overwrite=True.")
        compare(theirs, ours, self._folder)

    def _require_one_folder(self) -> None:
        """Rank 0 makes a file with a new name. An old copy of the folder on another machine cannot have it."""
        lockstep = self._lockstep
        if lockstep.ranks.size == 1:
            return
        with self._writing(), temporary_file(self._folder) as mark:
            if self._store is not None:
                mark.touch()
            sees = lockstep.share((self._folder / lockstep.share(mark.name)[0]).exists())
        if not all(sees):
            raise BatchError(
                f"the ranks {[rank for rank, seen in enumerate(sees) if not seen]} do not see the folder that rank 0 "
                "sees as out=. Every rank writes into it, so it must be one folder on a file system that they share."
            )

    def _named(self, names: Iterable[str]) -> list[Shard]:
        """Rank 0 has verified the earlier ones, and the rest were just written."""
        return [Shard(self._folder / name, verified=True) for name in names]

    def _release(self) -> None:
        if self._store is not None:
            self._store.release()

    def end_window(self) -> None:
        pass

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

    def collect(self) -> tuple[Contents, Tally, Metrics]:
        self._writer.close()
        written = self._lockstep.share([shard.file.name for shard in self._writer.shards])
        self._shards += self._named(itertools.chain(*written))
        tally, scored = Tally(), []
        for shard in self._shards:
            for start, stop, notes in batches_in(shard.table):
                tally.add(notes["tally"])
                if "scores" in notes:
                    scored.append(
                        (int(shard.row_ids[start:stop].min()), shard, start, stop, {"scores": notes["scores"]})
                    )
        for _, shard, start, stop, notes in sorted(scored, key=lambda batch: batch[0]):
            stored = ((path, cells) for path, cells in shard.columns.items() if is_hidden(path))
            columns = {path: cells.load(start, stop) for path, cells in stored}
            self._metrics.update(Scores.read(columns, notes))
        return Contents.of(self._shards, tally.rows), tally, self._metrics

    def finish(self, contents: Contents, results: Results) -> None:
        results.stats["resumed_rows"] = 0 if self.done is None else int(self.done.sum())
        if self._store is not None:
            with self._writing():
                self._store.finish(self._shards, contents, results.metrics, results.stats)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with suppress(BatchError):  # `add` or `collect` has raised it already, unless another error came first.
                self._writer.close()
        finally:
            self._release()
        if isinstance(error, KeyboardInterrupt) and self._lockstep.ranks.size > 1:
            error.args = (f"{self._folder} holds the finished rows. Run the same call again to resume.",)
        elif isinstance(error, KeyboardInterrupt):
            rows = self._writer.rows_written + (0 if self.done is None else int(self.done.sum()))
            error.args = (f"{self._folder} holds {count(rows, 'finished row')}. Run the same call again to resume.",)


Sink = InMemory | OnDisk


def conclude(sink: Sink, started: float, window: tuple[int, int] | None) -> tuple[Results, Tally]:
    """After the last batch: the results, with their metrics and stats."""
    contents, tally, scorer = sink.collect()
    results = Results(contents)
    results.metrics.update(tally.metrics())
    scorer.finish(results)
    results.stats.update(tally.stats(window), seconds=time.perf_counter() - started)
    sink.finish(contents, results)
    return results, tally
