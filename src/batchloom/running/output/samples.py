"""Which of a folder's stored batches a resumed run computes again."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from batchloom.core.layout import Ints
from batchloom.core.tree import Path
from batchloom.loading.plan import STREAM_WINDOW_ROWS
from batchloom.results.shard import Shard, batches_in
from batchloom.running.scoring.totals import TOTALS

_FEW_ROWS, _MANY_ROWS, _SHARE = 8, 512, 0.02
# Rare values are looked for among so many rows, where each has at most so many numbers.
_SEARCHED_ROWS, _SMALL_VALUE = 50_000, 64


class StoredBatch(NamedTuple):
    shard: Shard
    start: int
    stop: int
    notes: dict[str, Any]

    @property
    def ids(self) -> Ints:
        return self.shard.row_ids[self.start : self.stop]

    @property
    def totals(self) -> dict[str, Any]:
        return self.notes[TOTALS]  # type: ignore[no-any-return]


def stored_batches(shards: Iterable[Shard]) -> list[StoredBatch]:
    return [StoredBatch(shard, *batch) for shard in shards for batch in batches_in(shard.table)]


def from_the_start(stored: list[StoredBatch]) -> list[StoredBatch]:
    """Of a stream, whose rows must be set aside from the first up to those that are computed again."""
    first = min((batch.ids.max() for batch in stored), default=0) // STREAM_WINDOW_ROWS
    return [batch for batch in stored if batch.ids.max() // STREAM_WINDOW_ROWS == first]


def few(stored: list[StoredBatch]) -> list[StoredBatch]:
    """Batches with padding: the widest, the narrowest, and so on. Always a whole one, since only that has a loss."""
    padded = [batch for batch in stored if batch.totals.get("positions") != batch.totals.get("real_positions")]
    left = sorted(padded or stored, key=lambda batch: batch.totals.get("positions", 0) / len(batch.ids))
    sample = [left.pop()]
    while left and sum(len(batch.ids) for batch in [*sample, left[len(sample) % 2 - 1]]) <= _FEW_ROWS:
        sample.append(left.pop(len(sample) % 2 - 1))
    return sample


def many(
    stored: list[StoredBatch], done: list[StoredBatch], discrete: Collection[Path], is_costly: bool
) -> list[StoredBatch]:
    """More batches, for outputs that a change may alter in few rows: by turns one with a rare value, and any other."""
    rows = max(_SHARE * sum(len(batch.ids) for batch in stored), 0 if is_costly else _MANY_ROWS)
    # Every rank must draw the same, whatever the order of the shards.
    drawn = sorted(stored, key=lambda batch: int(batch.ids[0]))
    random.Random(0).shuffle(drawn)
    searched = _up_to(_SEARCHED_ROWS, drawn)
    values = [_small_values(batch, discrete) for batch in searched]
    counts = Counter(itertools.chain(*values))
    rarest = sorted(range(len(searched)), key=lambda at: min(map(counts.__getitem__, values[at]), default=len(drawn)))
    order = dict.fromkeys(itertools.chain(*zip(rarest, range(len(drawn)), strict=False), range(len(drawn))))
    firsts = {int(batch.ids[0]) for batch in done}
    rows -= sum(len(batch.ids) for batch in done)
    return _up_to(rows, [drawn[at] for at in order if drawn[at].ids[0] not in firsts])


def _up_to(rows: float, batches: list[StoredBatch]) -> list[StoredBatch]:
    """The first batches that have at least so many rows."""
    before = itertools.accumulate((len(batch.ids) for batch in batches), initial=0)
    return [batch for batch, earlier in zip(batches, before, strict=False) if earlier < rows]


def _small_values(batch: StoredBatch, paths: Collection[Path]) -> set[tuple[Path, int]]:
    found: set[tuple[Path, int]] = set()
    for path in batch.shard.columns.keys() & paths:
        for value in map(batch.shard.columns[path].__getitem__, range(batch.start, batch.stop)):
            if torch.is_tensor(value) and value.numel() > _SMALL_VALUE:
                break
            found.add((path, hash(repr(value.tolist() if torch.is_tensor(value) else value))))
    return found
