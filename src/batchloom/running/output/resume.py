"""Taking up a folder's stored rows, once a few of them have been computed again and have come out the same.

That sees what no description of a run can: a function's body, a decorator, a hook, or a value in a closure.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from batchloom.core.compare import difference, is_half, tolerance
from batchloom.core.errors import dataset_row, warn
from batchloom.core.layout import Ints
from batchloom.core.tree import Path, name_of
from batchloom.loading.plan import STREAM_WINDOW_ROWS
from batchloom.loading.sources import Stream
from batchloom.results.chunk import PREDICTIONS, TARGETS
from batchloom.results.shard import Shard, batches_in
from batchloom.running.executors.base import Rows
from batchloom.running.executors.ladder import Ladder
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.inputs.schedule import Schedule
from batchloom.running.output.fingerprint import another_evaluation
from batchloom.running.output.sinks import OnDisk
from batchloom.running.output.stream_check import StreamCheck
from batchloom.running.scoring.loss import LOSS_NAMES
from batchloom.running.scoring.totals import TOTALS

# One whole batch is computed again, since only that has a stored loss; and more, up to this many rows.
_SAMPLE_ROWS = 8
_LOSS = ("the loss",)


class StoredBatch(NamedTuple):
    shard: Shard
    start: int
    stop: int
    totals: dict[str, Any]

    @property
    def ids(self) -> Ints:
        return self.shard.row_ids[self.start : self.stop]


def resume(
    sink: OnDisk, schedule: Schedule, ladder: Ladder, running: Callable[[], AbstractContextManager[None]], rank: int
) -> None:
    """Refuse a folder whose rows this run would not make. Rows that were stored unchecked are then checked."""
    if isinstance(schedule.source, Stream):
        notes = (notes for shard in sink.shards for _, _, notes in batches_in(shard.table))
        part = rank if schedule.sharded else None
        sink.stream = StreamCheck(schedule.source, notes, sink.earlier["rows"], sink.folder, part)
        schedule.read_through(sink.stream)
    if sink.earlier["batching"] is not None:
        ladder.go_down(sink.earlier["batching"], None)
    if sink.shards:
        sample = _choose(sink.shards, isinstance(schedule.source, Stream))
        batches = schedule.batches_of(np.unique(np.concatenate([stored.ids for stored in sample])))
        checks = ladder.may_fail
        with running():
            # Unchecked, as a failing check would drop the folder's rows before they were known to be this run's.
            ladder.use_checks(False)
            _require_same(sample, lambda: _run(ladder, batches), sink)
            ladder.use_checks(checks)
            if checks and not sink.earlier["checked"]:
                _run(ladder, batches)


def _choose(shards: list[Shard], is_stream: bool) -> list[StoredBatch]:
    """Small batches with padding: the widest, the narrowest, and so on. A stream's come from its start."""
    stored = [
        StoredBatch(shard, start, stop, notes[TOTALS])
        for shard in shards
        for start, stop, notes in batches_in(shard.table)
    ]
    if is_stream:
        first = min(batch.ids.max() for batch in stored) // STREAM_WINDOW_ROWS
        stored = [batch for batch in stored if batch.ids.max() // STREAM_WINDOW_ROWS == first]
    stored = [
        batch for batch in stored if batch.totals.get("positions") != batch.totals.get("real_positions")
    ] or stored
    stored.sort(key=lambda batch: batch.totals.get("positions", 0) / (batch.stop - batch.start))
    sample = [stored.pop()]
    while stored and sum(len(batch.ids) for batch in [*sample, stored[len(sample) % 2 - 1]]) <= _SAMPLE_ROWS:
        sample.append(stored.pop(len(sample) % 2 - 1))
    return sample


def _run(ladder: Ladder, batches: Iterable[PreparedBatch]) -> list[Rows]:
    for batch in batches:
        ladder.submit(batch)
    return list(ladder.finished(wait=True))


def _require_same(sample: list[StoredBatch], run: Callable[[], list[Rows]], sink: OnDisk) -> None:
    results, again = run(), None
    has = {row for rows in results for row in rows.row_ids}
    sample = [stored for stored in sample if has.issuperset(stored.ids.tolist())]  # The others are other ranks' rows.
    found = _values(results)
    # The same batch on the same machine repeats to the last bit, even in half precision.
    stored_batches = {tuple(stored.ids.tolist()) for stored in sample}
    repeats = sink.earlier["machine"] == sink.fingerprint.stored["machine"]
    repeats &= all(tuple(rows.row_ids) in stored_batches for rows in results)
    is_coarse = any(rows.is_coarse for rows in results) or is_half(list(found.values()))
    expected = _stored_values(sample, {path[0] for path, _ in found})
    for key in sorted(expected.keys() | found.keys(), key=str):
        gap = difference(found.get(key), expected.get(key))
        if gap <= tolerance(is_coarse and not repeats):
            continue
        again = again or _values(run())
        path, row = key
        if gap > 8 * difference(found.get(key), again.get(key)):
            where = "" if row is None else f" of {dataset_row(row)}"
            raise another_evaluation(
                sink.folder,
                f". It differs in what it computes: {name_of(path).strip('<>')}{where} is not what was stored. "
                "The step, the collator or the weights in use, such as an adapter's, have changed.",
            )
        if gap > tolerance(True):
            warn(f"{name_of(path)!r} is random, so the rows in {sink.folder} are known by their data and options only.")
            return


def _values(results: list[Rows]) -> dict[tuple[Path, int | None], Any]:
    """What the model made of each row, and the rows' loss. Inputs that were carried along are in the data's digest."""
    values = _loss(rows.chunk.notes[TOTALS] for rows in results)
    for rows in results:
        for path, cells in rows.chunk.columns.items():
            if path in rows.outputs or path[0] in LOSS_NAMES or path in (PREDICTIONS, TARGETS):
                values |= {(path, row): cells[position] for position, row in enumerate(rows.row_ids)}
    return values


def _stored_values(sample: list[StoredBatch], roots: set[Any]) -> dict[tuple[Path, int | None], Any]:
    values = _loss(stored.totals for stored in sample)
    for stored in sample:
        for path, cells in stored.shard.columns.items():
            if path[0] in roots:
                values |= {(path, row): cells[at] for at, row in enumerate(stored.ids.tolist(), stored.start)}
    return values


def _loss(totals: Iterable[dict[str, Any]]) -> dict[tuple[Path, int | None], Any]:
    sums = [(batch.get("loss_sum", 0.0), batch.get("loss_weight", 0.0)) for batch in totals]
    return {(_LOSS, None): [float(sum(batch[part] for batch in sums)) for part in (0, 1)]}
