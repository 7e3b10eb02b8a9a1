"""Where finished rows go: into memory, into a folder from which the run can resume, or on to the caller in order."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from batchloom.core.errors import BatchError, count, option, phrase, warn
from batchloom.core.layout import Bools
from batchloom.core.tree import nest
from batchloom.distributed.lockstep import Lockstep
from batchloom.results import wire
from batchloom.results.chunk import PREDICTIONS, SCORES, Chunk, Contents, cell_bytes, is_hidden
from batchloom.results.keeper import Keeper
from batchloom.results.manifest import Manifest
from batchloom.results.record import Record
from batchloom.results.results import Results
from batchloom.results.scoring.metric_inputs import Scores
from batchloom.results.scoring.metrics import Metrics
from batchloom.results.scoring.row_scores import HELD_BYTES, RowScores, bytes_to_hold
from batchloom.results.shard import Shard, batches_in, temporary_file
from batchloom.results.store import Store, is_taken_over, take_over
from batchloom.results.writer import ShardWriter, cannot_write
from batchloom.running.output.fingerprint import Fingerprint
from batchloom.running.output.stream_check import StreamCheck
from batchloom.running.scoring.totals import TOTALS, Totals

# Among a stored batch's notes: the rung that it ran on, and a digest of what decided its rounding.
BATCHING, MACHINE = "batching", "machine"
_EXCHANGE_BYTES = 128 * 2**20
_LARGE_SCORES_BYTES_A_ROW = 2**20
_FIRST_WINDOW_ROWS, _MOST_WINDOW_ROWS, _WINDOW_BYTES = 64, 2048, 128 * 2**20


class Sink:
    """Takes finished rows, and makes the `Results` at the end.

    Attributes:
        done, resumed_rows: Which rows it has from an earlier run, and how many.
        passes_rows_on: Whether a window's rows leave it when the window ends, and cannot be taken back after that.
    """

    done: Bools | None = None
    passes_rows_on = False
    resumed_rows = 0

    def add(self, chunk: Chunk) -> None:
        raise NotImplementedError

    def earlier_rungs(self) -> set[str]:
        """The rungs on which an earlier run made the rows that are `done`."""
        return set()

    def end_window(self) -> None:
        """All ranks call this together, once the window's rows have passed their checks."""

    def discard(self, batching: str) -> int:
        """Drop the rows not yet passed on, to be redone on the rung `batching`. Returns how many this rank had made."""
        raise NotImplementedError

    def collect(self) -> tuple[Results, Totals]:
        """The results of all ranks, with their metrics."""
        raise NotImplementedError

    def finish(self, results: Results) -> None:
        """The results now have their stats too."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass


def _results(
    contents: Contents, totals: Totals, metrics: Metrics, rows: RowScores | None = None
) -> tuple[Results, Totals]:
    results = Results(contents)
    results.metrics.update(totals.metrics())
    results.record = Record.of_run(metrics.given, rows)
    metrics.finish(results)
    return results, totals


class InMemory(Sink):
    def __init__(self, metrics: Metrics, keeper: Keeper, lockstep: Lockstep, passes_rows_on: bool = False) -> None:
        self._metrics, self._keeper, self._totals, self.passes_rows_on = metrics, keeper, Totals(), passes_rows_on
        self._lockstep, self._unsent, self._own_rows = lockstep, deque[Chunk](), 0
        self._merges = lockstep.ranks.size > 1 and metrics.merge
        self._rows, self._room = RowScores(), HELD_BYTES / lockstep.ranks.size

    def add(self, chunk: Chunk) -> None:
        self._own_rows += len(chunk.row_ids)
        if self._lockstep.ranks.size == 1 and not self.passes_rows_on:
            self._take(chunk)
        else:
            self._unsent.append(self._scored(chunk) if self._merges else chunk)

    def end_window(self) -> None:
        """Every rank takes every chunk, in one order, so all come to the same totals, metrics and results."""
        if self.passes_rows_on:
            self._own_rows = 0
        while self._lockstep.ranks.size == 1 and self._unsent:
            self._take(self._unsent.popleft())
        while any(self._lockstep.share(bool(self._unsent))):
            sending, size = [], 0
            while self._unsent and size < _EXCHANGE_BYTES // self._lockstep.ranks.size:
                sending.append(self._unsent.popleft())
                size += sum(map(cell_bytes, sending[-1].columns.values()))
            for payload in self._lockstep.exchange([wire.to_bytes(sending)]):
                for chunk in wire.from_bytes(payload):
                    self._take(chunk)

    def _scored(self, chunk: Chunk) -> Chunk:
        """Feed this rank's metrics. Their inputs go on to the other ranks only while they are small enough to hold."""
        if "scores" not in chunk.notes:
            return chunk
        self._metrics.update(Scores.read(chunk.columns, chunk.notes))
        self._room -= bytes_to_hold(chunk)
        sent = {path: cells for path, cells in chunk.columns.items() if self._room >= 0 or path not in SCORES}
        return Chunk(chunk.row_ids, sent, chunk.notes)

    def _take(self, chunk: Chunk) -> None:
        self._totals.add(chunk.notes[TOTALS])
        if "scores" in chunk.notes and not self._merges:
            self._metrics.update(Scores.read(chunk.columns, chunk.notes))
        if not self.passes_rows_on:
            self._rows.add(chunk)
        if kept := {path: cells for path, cells in chunk.columns.items() if not is_hidden(path)}:
            self._keeper.add(Chunk(chunk.row_ids, kept))

    def discard(self, batching: str) -> int:
        self._unsent.clear()
        if not self.passes_rows_on:
            self._keeper.discard()
            self._metrics, self._totals, self._rows = self._metrics.fresh(), Totals(), RowScores()
        rows, self._own_rows = self._own_rows, 0
        return rows

    def collect(self) -> tuple[Results, Totals]:
        if self._merges:
            self._metrics.join(self._lockstep.share, self._lockstep.ranks.rank)
        return _results(self._keeper.contents(self._totals.rows), self._totals, self._metrics, self._rows)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            with suppress(BatchError):
                self._keeper.discard()


class InOrder(Sink):
    """For `predict`: holds this rank's finished rows until those before them are out."""

    passes_rows_on = True

    def __init__(self) -> None:
        self._places: dict[int, tuple[Chunk, int]] = {}
        self._totals, self._windows_totals = Totals(), list[dict[str, Any]]()
        self._next_row = self._rows_seen = self._bytes_seen = 0
        self._has_ended_window = False

    def add(self, chunk: Chunk) -> None:
        self._places.update((row, (chunk, position)) for position, row in enumerate(chunk.row_ids.tolist()))
        self._windows_totals.append(chunk.notes[TOTALS])
        self._rows_seen += len(chunk.row_ids)
        self._bytes_seen += sum(map(cell_bytes, chunk.columns.values()))
        self._has_ended_window = False

    def end_window(self) -> None:
        while self._windows_totals:
            self._totals.add(self._windows_totals.pop())
        self._has_ended_window = True

    def discard(self, batching: str) -> int:
        rows, self._places, self._windows_totals = len(self._places), {}, []
        return rows

    def collect(self) -> tuple[Results, Totals]:
        return Results(Contents.of([], 0)), self._totals

    def ready(self) -> Iterator[dict[str, Any]]:
        """The rows that are next in input order. After a window, all that it holds, since other ranks have the gaps."""
        if self._has_ended_window:
            yield from map(self._pop, sorted(self._places))
        while self._next_row in self._places:
            yield self._pop(self._next_row)

    def _pop(self, row_id: int) -> dict[str, Any]:
        (chunk, position), self._next_row = self._places.pop(row_id), row_id + 1
        return {"row_id": row_id, **nest((path, cells[position]) for path, cells in chunk.columns.items())}

    def window_rows(self) -> int:
        """Few at first, for an early first row; then as many as memory allows, for less padding."""
        fitting = _WINDOW_BYTES * self._rows_seen // max(self._bytes_seen, 1) if self._rows_seen else _FIRST_WINDOW_ROWS
        return max(min(fitting, _MOST_WINDOW_ROWS, max(4 * self._rows_seen, _FIRST_WINDOW_ROWS)), 8)


class OnDisk(Sink):
    """The totals and metrics are always made from the shards, so an interruption cannot change them.

    Entering reads the folder and changes nothing in it. `begin` comes next.

    Attributes:
        shards: Those of an earlier run with the same fingerprint, and after `collect` this run's too.
        earlier: What that run's manifest says of how its rows were made, and of how many there are.
        stream: The check of the stream that the rows come from, whose digests are stored with them.
    """

    def __init__(
        self,
        folder: Path,
        overwrite: bool,
        metrics: Metrics,
        lockstep: Lockstep,
        fingerprint: Callable[[], Fingerprint],
    ) -> None:
        self.folder, self._overwrite, self._metrics = folder, overwrite, metrics
        self._lockstep, self._make_fingerprint = lockstep, fingerprint
        self.stream: StreamCheck | None = None
        self._store: Store | None = None
        self._writer: ShardWriter | None = None
        self._tried_metrics, self._own_rows = False, 0

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self.folder, error) from error

    def __enter__(self) -> None:
        try:
            with self._writing():
                self._store = None if self._lockstep.ranks.rank else Store(self.folder, self._overwrite)
            self._require_one_folder()
            self.fingerprint, found = self._make_fingerprint(), None
            if (store := self._store) is not None:
                with self._writing():
                    store.find_earlier(lambda manifest: self.fingerprint.require_same(manifest, self.folder))
                found = [_how_made(store.earlier), [shard.file.name for shard in store.shards]]
            self.earlier, names = self._lockstep.share(found)[0]
        except BaseException:
            self._release()
            raise
        self.shards = self._named(names)
        if self.shards:
            self.done = np.zeros(max(shard.row_ids.max() for shard in self.shards) + 1, bool)
            for shard in self.shards:
                self.done[shard.row_ids] = True
            self.resumed_rows = int(self.done.sum())

    def begin(self, batching: str | None, *, start_over: bool = False) -> None:
        """Start writing. `batching` is the rung that a failed check has brought the run down to, if one has."""
        begun, ranks = None, self._lockstep.ranks
        self._lockstep.settle()  # No rank is writing, or has refused the folder.
        if self._store is not None:
            with self._writing():
                self._store.begin({**self.fingerprint.stored, "batching": batching}, start_over=start_over)
            begun = [vars(self._store.manifest), self._store.waits, self._store.next_number]
        fields, waits, first_number = self._lockstep.share(begun)[0]
        self._manifest, numbers = Manifest(**fields), itertools.count(first_number + ranks.rank, ranks.size)
        on_first = self._take_over if waits else None
        self._writer = ShardWriter(self.folder, self._manifest.run, numbers, durable=True, on_first=on_first)

    def earlier_rungs(self) -> set[str]:
        notes = (notes for shard in self.shards for _, _, notes in batches_in(shard.table))
        return {batch[BATCHING] for batch in notes if BATCHING in batch}

    def _take_over(self) -> None:
        """Whichever rank first has rows on disk replaces the old run."""
        if not is_taken_over(self.folder, self._manifest.run):
            take_over(self.folder, self._manifest)

    def _require_one_folder(self) -> None:
        """Rank 0 makes a file with a new name. An old copy of the folder on another machine cannot have it."""
        lockstep = self._lockstep
        if lockstep.ranks.size == 1:
            return
        with self._writing(), temporary_file(self.folder) as mark:
            if self._store is not None:
                mark.touch()
            sees = lockstep.share((self.folder / lockstep.share(mark.name)[0]).exists())
        if not all(sees):
            raise BatchError(
                f"the ranks {[rank for rank, seen in enumerate(sees) if not seen]} do not see the folder that rank 0 "
                f"sees as {option('out')}. Every rank writes into it, so it must be on a file system that they share."
            )

    def _named(self, names: Iterable[str]) -> list[Shard]:
        """Rank 0 has verified the earlier ones, and the rest were just written."""
        return [Shard(self.folder / name, verified=True) for name in names]

    def _release(self) -> None:
        if self._store is not None:
            self._store.release()

    def add(self, chunk: Chunk) -> None:
        assert self._writer is not None
        if "scores" in chunk.notes and not self._tried_metrics:
            # A metric that does not suit the outputs should fail now, not when the last row is done.
            self._tried_metrics = True
            self._metrics.fresh().update(Scores.read(chunk.columns, chunk.notes))
            if (size := cell_bytes(chunk.columns[PREDICTIONS]) // len(chunk.row_ids)) > _LARGE_SCORES_BYTES_A_ROW:
                warn(
                    f"the metrics' predictions are stored for resuming, and take {size / 2**20:.0f} MiB a row. "
                    "If they need less, reduce them with predictions=, for example to the argmax."
                )
        if self.stream is not None:
            chunk.notes["stream"] = self.stream.digests_for(chunk.row_ids)
        chunk.notes[MACHINE] = self.fingerprint.machine
        self._writer.add(chunk)
        self._own_rows += len(chunk.row_ids)

    def discard(self, batching: str) -> int:
        if self._writer is not None:
            self._writer.on_first = None  # An overwritten run must not be removed for rows that are dropped.
            self._writer.close()
        rows, self._own_rows, self.shards, self.done, self.resumed_rows = self._own_rows, 0, [], None, 0
        self.begin(batching, start_over=True)
        return rows

    def collect(self) -> tuple[Results, Totals]:
        assert self._writer is not None
        self._writer.close()
        written = self._lockstep.share([shard.file.name for shard in self._writer.shards])
        self.shards += self._named(itertools.chain(*written))
        totals, scored = Totals(), []
        for shard in self.shards:
            for start, stop, notes in batches_in(shard.table):
                totals.add(notes[TOTALS])
                if "scores" in notes:
                    first_row = int(shard.row_ids[start:stop].min())
                    scored.append((first_row, shard, start, stop, {"scores": notes["scores"]}))
        for _, shard, start, stop, notes in sorted(scored, key=lambda batch: batch[0]):
            stored = ((path, cells) for path, cells in shard.columns.items() if path in SCORES)
            self._metrics.update(Scores.read({path: cells.load(start, stop) for path, cells in stored}, notes))
        self._contents = Contents.of(self.shards, totals.rows)
        return _results(self._contents, totals, self._metrics)

    def finish(self, results: Results) -> None:
        results.stats["resumed_rows"] = self.resumed_rows
        results.record.fingerprint = self._manifest.fingerprint
        if self._store is not None:
            with self._writing():
                self._store.finish(self.shards, self._contents, results.metrics, results.stats, results.record.about)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with suppress(BatchError):  # `add` or `collect` has raised it already, unless another error came first.
                if self._writer is not None:
                    self._writer.close()
        finally:
            self._release()
        if isinstance(error, KeyboardInterrupt) and not self._holds_old_run():
            rows = count(self.resumed_rows + (self._writer.rows_written if self._writer else 0), "finished row")
            held = rows if self._lockstep.ranks.size == 1 else "the finished rows"
            error.args = (f"{self.folder} holds {held}. Run {phrase('the same call')} again to resume.",)

    def _holds_old_run(self) -> bool:
        return self._overwrite and (self._writer is None or not is_taken_over(self.folder, self._manifest.run))


def _how_made(manifest: Manifest | None) -> dict[str, Any]:
    fingerprint = {} if manifest is None else manifest.fingerprint
    how = {name: fingerprint.get(name) for name in ("batching", "checked")}
    return {**how, "rows": None if manifest is None else manifest.rows}
