"""Which rank evaluates which row.

Rows are taken a window at a time. Ranks that have the same data plan the same batches, and deal them out by tokens.
Ranks that each have a part of the data plan their own, and number the rows as if they took turns.
"""

from __future__ import annotations

import heapq
import itertools
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from batchloom.core.errors import BatchError, warn
from batchloom.core.layout import Ints
from batchloom.distributed.agreement import require_same
from batchloom.distributed.lockstep import Lockstep
from batchloom.loading.digest import BLOCK_ROWS, digest_rows
from batchloom.loading.plan import STREAM_WINDOW_ROWS, Plan, Window, shortest_first
from batchloom.loading.same_data import require_same_rows
from batchloom.loading.sources import IndexedRows, Source, Stream, as_items
from batchloom.loading.windows import WINDOW_BYTES, read_window

_WINDOW_ROWS_A_RANK = 4096
# Every rank holds the whole window of a stream that they all read.
_MOST_STREAM_WINDOW_ROWS = 65536
_SAY_WHICH = "If each rank has a part of the data, pass sharded=True; if they should have the same, seed what varies."


def find_sharing(source: Source, sharded: bool | None, lockstep: Lockstep) -> tuple[Source, bool]:
    """The source to read, and whether each rank has a part of the data, judged by a few rows if not said."""
    if lockstep.ranks.size == 1:
        return source, False
    require_same(lockstep, {"sharded=": bool(sharded)}, "Rows would be lost or repeated.")
    if sharded:
        return Stream(_blocks(source)) if isinstance(source, IndexedRows) else source, True
    require_same_rows(source, lockstep, _SAY_WHICH)
    if isinstance(source, IndexedRows):
        return source, False
    reader = source.open()
    head = reader.read(BLOCK_ROWS)
    differs = len(set(lockstep.share(digest_rows(head.data) if len(head) else ""))) > 1
    if sharded is None and differs:
        warn("the ranks' streams differ, so each is taken as that rank's part of the data. Say so with sharded=True.")
    rest = itertools.takewhile(len, (reader.read(BLOCK_ROWS) for _ in itertools.count()))
    blocks = (item for block in itertools.chain([head], rest) for item in _blocks(block))
    return Stream(blocks), differs and sharded is None


def _blocks(source: IndexedRows) -> Iterator[object]:
    for start in range(0, len(source), BLOCK_ROWS):
        yield from as_items(source.span(start, min(start + BLOCK_ROWS, len(source))))


class Sharing:
    """`rows_a_rank` is asked before each window, if the caller must bound what a rank holds."""

    def __init__(self, plan: Plan, lockstep: Lockstep, sharded: bool, rows_a_rank: Callable[[], int] | None) -> None:
        self._plan, self._lockstep, self._sharded, self._rows_a_rank = plan, lockstep, sharded, rows_a_rank
        self._rank, self._size = lockstep.ranks.rank, lockstep.ranks.size
        self._loads = [(0, rank) for rank in range(self._size)]

    def windows(self) -> Iterator[Window]:
        """All ranks get the same number of windows."""
        source, start = self._plan.source, 0
        reader = source.open() if isinstance(source, Stream) else None
        while True:
            wanted = self._window_rows()
            # Ranks that each have a part must read as many rows, or the rows could not be numbered by turns.
            most_bytes = None if self._sharded else WINDOW_BYTES
            held = None if reader is None else read_window(reader, wanted, most_bytes, self._plan.in_whole_batches(1))
            if held is None:
                assert isinstance(source, IndexedRows)
                ids, total = np.arange(start, min(start + wanted, len(source))), min(wanted, len(source) - start)
            else:
                ids, total = self._number(held, start)
            if not total:
                return
            sizes = self._measure(source if held is None else held, ids, 0 if held is not None else start)  # type: ignore[arg-type]
            start += total
            yield Window(ids, sizes, held, start)

    def _window_rows(self) -> int:
        is_stream = isinstance(self._plan.source, Stream)
        rows = STREAM_WINDOW_ROWS if is_stream else _WINDOW_ROWS_A_RANK
        if self._rows_a_rank is not None:
            rows = min(self._lockstep.share(self._rows_a_rank()))
        if not self._sharded:
            rows = min(rows * self._size, _MOST_STREAM_WINDOW_ROWS) if is_stream else rows * self._size
        return self._plan.in_whole_batches(rows)

    def _number(self, held: IndexedRows, start: int) -> tuple[Ints, int]:
        """The ids of the rows that this rank has read from its stream, and how many the window has in all."""
        if not self._sharded:
            if len(set(self._lockstep.share(digest_rows(held.data) if len(held) else ""))) > 1:
                raise BatchError(f"the ranks' streams differ after row {start}. {_SAY_WHICH}")
            return np.arange(start, start + len(held)), len(held)
        counts, turns = np.array(self._lockstep.share(len(held))), np.arange(len(held))[:, None]
        if hasattr(stream := self._plan.source.data, "check_parts"):  # A `StreamCheck`, where results are stored.
            stream.check_parts(start, counts)
        before = np.minimum(counts, turns).sum(1) + (counts[: self._rank] > turns).sum(1)
        return start + before, int(counts.sum())

    def _measure(self, rows: IndexedRows, ids: Ints, first: int) -> Ints:
        """With the same data, each rank reads only its slice of the window, and they exchange the sizes."""
        low, high = (
            (0, len(ids)) if self._sharded else (len(ids) * n // self._size for n in (self._rank, self._rank + 1))
        )
        try:
            sizes = self._plan.sizes(rows, first + low, first + high, int(ids[0]) + low if len(ids) else 0)
        except BatchError as error:
            error.row = None if error.row is None else int(ids[error.row - ids[0]])
            raise
        if self._sharded:
            return sizes
        sizer = self._plan.sizer
        parts = self._lockstep.exchange(
            [bytes([sizer.saw_tokens, sizer.can_measure]), sizes.reshape(-1).view(np.uint8)]
        )
        sizer.saw_tokens, sizer.can_measure = (any(part[flag] for part in parts) for flag in (0, 1))
        return np.concatenate([part[2:] for part in parts]).view(sizes.dtype).reshape(-1, 2)

    def own(self, batches: list[Ints], sizes: Ints) -> list[Ints]:
        """This rank's share: the largest batch first, each to the rank with the fewest tokens so far."""
        if self._sharded:
            return batches
        plan = zlib.crc32(b"".join(places.tobytes() + b"|" for places in batches))
        if len(set(self._lockstep.share(plan))) > 1:
            raise BatchError("the ranks planned different batches. Pass the same options and collator on every rank.")
        costs = [len(places) * max(int(sizes[places].max(0).prod()), 1) for places in batches]
        if self._plan.sizer.packs:
            costs = [int(sizes[places, 1].sum()) for places in batches]
        mine = []
        for index in sorted(range(len(batches)), key=lambda index: -costs[index]):
            load, rank = self._loads[0]
            heapq.heapreplace(self._loads, (load + costs[index], rank))
            mine += [index] * (rank == self._rank)
        own = [batches[index] for index in sorted(mine)]
        return shortest_first(own, sizes) if self._plan.order == "probe" else own
