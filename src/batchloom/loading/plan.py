"""Which rows go into which batch."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from batchloom.batching.reading import Rows
from batchloom.core.errors import BatchError, option, warn
from batchloom.core.layout import Array, Ints, offsets_of
from batchloom.core.tree import Path
from batchloom.loading.best_fit import best_fit
from batchloom.loading.families import Packer, RowTree
from batchloom.loading.fetching import informed
from batchloom.loading.sizes import RowSizer
from batchloom.loading.sources import ArrowRows, IndexedRows, Source, Stream, StreamReader
from batchloom.loading.windows import WINDOW_BYTES, read_window

STREAM_WINDOW_ROWS = 1024


@dataclass(frozen=True)
class Budget:
    """A batch holds at most `max_rows` rows and, padding included, at most `max_tokens` tokens.

    With `batch_cost`, a batch also ends early where that saves more padding than one more batch costs, in tokens.
    With `drop_last`, no batch is made of what is left over: too few rows, or too few batches for the ranks.
    """

    max_tokens: int | None
    max_rows: int | None
    batch_cost: int | None = None
    drop_last: bool = False

    @property
    def full_rows(self) -> int:
        """The number of rows that every batch must have a multiple of."""
        return (self.max_rows or 1) if self.drop_last and self.max_tokens is None else 1

    def room(self, multiple: int) -> int | None:
        """The most tokens in a pack that is padded to this multiple."""
        return self.max_tokens and max(self.max_tokens // multiple * multiple, 1)

    def cut(self, sizes: Array) -> list[int]:
        """Where batches start among rows of these sizes, taken in this order, and where the last one ends."""
        max_rows = self.max_rows or len(sizes)
        if self.max_tokens is None:
            return [*range(0, len(sizes), max_rows), len(sizes)]
        sizes = np.where(sizes > 0, sizes, 1)
        costs = sizes[:, 0] * sizes[:, 1]
        first_is_largest = bool((np.diff(sizes, axis=0) <= 0).all())
        bounds = [0]
        while (start := bounds[-1]) < len(sizes):
            rows = min(int(self.max_tokens / costs[start]), max_rows, len(sizes) - start)
            if rows > 1 and not first_is_largest:
                padded = np.maximum.accumulate(sizes[start : start + rows]).prod(axis=1) * np.arange(1, rows + 1)
                rows = int(np.searchsorted(padded, self.max_tokens, side="right"))
            if rows > 1 and self.batch_cost is not None:
                saved = (costs[start] - costs[start : start + rows]) * np.arange(rows, 0, -1)
                rows = int(saved.argmax()) if saved.max() > self.batch_cost else rows
            bounds.append(start + max(rows, 1))
        return bounds

    def pack(self, lengths: Array, multiple: int) -> tuple[Ints, list[int]]:
        """For lengths sorted from the longest down: an order that puts each pack's rows together, and its bounds."""
        pack_of = best_fit(np.ceil(lengths).astype(np.int64), self.room(multiple) or 1)
        bounds = offsets_of(np.bincount(pack_of)).tolist()
        if self.max_rows is not None:
            bounds = [
                *(cut for start, stop in pairwise(bounds) for cut in range(start, stop, self.max_rows)),
                bounds[-1],
            ]
        return np.argsort(pack_of, kind="stable"), bounds


class Job(list[int]):
    """The row ids of one batch. A stream cannot be asked for a row again, so its jobs bring the rows along."""

    rows: Rows | None = None
    not_per_token: frozenset[Path] = frozenset()
    is_filler = False
    families: Ints | None = None  # For each row, if some must stay together.

    @classmethod
    def of(cls, ids: Ints, places: Ints, held: IndexedRows | None, knowing: Any) -> Job:
        """`knowing` is a collator or a job that knows which fields of the stream are not per token."""
        job = cls(ids[places].tolist())
        if held is not None:
            job.rows, job.not_per_token = held.take(places.tolist()), getattr(knowing, "not_per_token", frozenset())
        return job

    def only(self, places: Iterable[int]) -> Job:
        held = None if self.rows is None else (IndexedRows if isinstance(self.rows, list) else ArrowRows)(self.rows)
        job = Job.of(np.array(self), chosen := np.array(list(places)), held, self)
        job.families = None if self.families is None else self.families[chosen]
        return job

    @property
    def pieces(self) -> int:
        """The most parts that it can be cut into."""
        return len(self) if self.families is None else len(np.unique(self.families))

    def part(self, number: int, parts: int) -> Job:
        pieces = np.arange(len(self)) if self.families is None else np.unique(self.families, return_inverse=True)[1]
        return self.only(np.flatnonzero(pieces % parts == number))


class Window(NamedTuple):
    """Rows that are planned together. A stream's rows are `held`. No row of a later window has an id below `stop`."""

    ids: Ints
    sizes: Array
    held: IndexedRows | None
    stop: int


@dataclass
class Cursor:
    """How far a pass has planned: all that the next window's batches depend on, besides its rows."""

    random: np.random.Generator | None
    collator: Any
    reader: StreamReader | None = None
    row: int = 0


class Plan:
    """The batches of one pass over a source. The same options and epoch always give the same batches.

    Args:
        budget: The budget, or a function that chooses it once the sizer has seen the first rows.
        order: Of the batches in a window: "shuffled"; "input", by their earliest row; or "probe", which is the shortest
            batch, where probes and checks are cheap, and then the rest from the longest down, so that memory is reused.
        window: How many consecutive rows are planned together, or a function asked before each window.
            Unless it is a number, a stream's window also ends at `window_bytes`.
    """

    def __init__(
        self,
        source: Source,
        sizer: RowSizer,
        budget: Budget | Callable[[RowSizer], Budget],
        *,
        sort: bool,
        order: str,
        seed: int = 0,
        window: int | Callable[[], int] | None = None,
    ) -> None:
        self.source, self.sizer, self.budget = source, sizer, budget
        self.sort, self.order, self.seed = sort, order, seed
        self.window = window or (STREAM_WINDOW_ROWS if isinstance(source, Stream) else None)
        self.window_bytes: int | None = None if isinstance(window, int) else WINDOW_BYTES
        self._flattens = getattr(sizer.collator, "flattens", False)
        if self._flattens and sizer.collator.share:
            if sizer.lengths is not None:
                raise BatchError(f"with share=True the tokens that are computed count. Leave out {option('lengths')}.")
            if isinstance(source, IndexedRows):  # Windows of shuffled rows would scatter the families.
                self.window = None
        self._all_sizes: Array | None = None
        self._trees: dict[int, RowTree | None] = {}
        self._has_warned = False
        # Only a limit that the user has set is worth calling their collator and reading their rows again.
        self._is_limited = self.max_tokens is not None
        self._checksum = 0
        self._counts: dict[tuple[int, int], int] = {}

    def jobs(self, epoch: int = 0) -> Iterator[Job]:
        return chain.from_iterable(self.jobs_by_window(epoch))

    def jobs_by_window(self, epoch: int, cursor: Cursor | None = None) -> Iterator[Iterator[Job]]:
        cursor = cursor or self.cursor(epoch)
        for window in self.windows(cursor.random, cursor.reader, cursor.row):
            cursor.collator, cursor.row = informed(cursor.collator, window.held), window.stop
            yield _jobs(*self._grouped(window, cursor.random), cursor.collator)

    def cursor(self, epoch: int) -> Cursor:
        return Cursor(self._random(epoch), self.sizer.collator)

    def count(self, epoch: int) -> int:
        """How many batches the epoch has."""
        if isinstance(self.source, Stream):
            raise TypeError("a loader over a stream has no length")
        key = (epoch, len(self.source))
        if key not in self._counts:
            random = self._random(epoch)
            self._counts = {key: sum(len(self._grouped(window, random)[1]) for window in self.windows(random))}
        return self._counts[key]

    def describe(self) -> dict[str, Any]:
        """All that decides the batches, besides the epoch."""
        assert isinstance(self.budget, Budget)
        described = {
            "max_tokens": self.budget.max_tokens,
            "batch_size": self.budget.max_rows,
            "shuffle": self.order == "shuffled",
            "seed": self.seed,
            "sort": self.sort,
            "window": self.window,
            "pack": self.sizer.packs and self.sizer.multiple,
            "rows": None,
            **({"drop_last": True} if self.budget.drop_last else {}),
            **({"share": True} if self._flattens and self.sizer.collator.share else {}),
        }
        if isinstance(self.source, IndexedRows):
            self._measure_all(self.source)
            described.update(rows=len(self.source), lengths_checksum=self._checksum)
        else:
            described["window_bytes"] = self.window_bytes
        return described

    @property
    def max_tokens(self) -> int | None:
        return self.budget.max_tokens if isinstance(self.budget, Budget) else None

    def warn_if_past_budget(self, batch: Any) -> None:
        """For a loader, which cannot split such a batch: its length, its ranks and its state count on the plan."""
        if self.max_tokens and not self._has_warned and (positions := self.sizer.passes(batch, self.max_tokens)):
            self._has_warned = True
            warn(
                f"a batch has {positions:,} positions, but max_tokens is {self.max_tokens:,}, and more may follow. "
                "Its rows came out longer than they were measured, from the dataset or from the collator. "
                f"Give the most that each row can take with {option('lengths')}."
            )

    def _random(self, epoch: int) -> np.random.Generator | None:
        return np.random.default_rng([self.seed % 2**64, epoch]) if self.order == "shuffled" else None

    def _measure_all(self, source: IndexedRows) -> Array:
        if self._all_sizes is None or len(self._all_sizes) != len(source):
            sizes = self.sizes(source, 0, len(source), 0)
            self._all_sizes = sizes = self.sizer.with_room_to_vary(source, sizes) if self._is_limited else sizes
            whole = sizes.astype("<i8", copy=False)
            self._checksum = zlib.crc32((whole if (whole == sizes).all() else sizes.astype("<f8")).tobytes())
        return self._all_sizes

    @property
    def _batch_rows(self) -> int:
        """A window has whole batches only, or every window would end in a short one."""
        return (self.budget.max_rows or 1) if isinstance(self.budget, Budget) and not self.max_tokens else 1

    def _window_rows(self, most: int) -> int:
        return self.in_whole_batches((self.window() if callable(self.window) else self.window) or most)

    def in_whole_batches(self, rows: int) -> int:
        return rows + -rows % self._batch_rows

    def windows(
        self, random: np.random.Generator | None = None, reader: StreamReader | None = None, start: int = 0
    ) -> Iterator[Window]:
        """A stream may have a `reader` already, which has come to the row `start`."""
        source = self.source
        if isinstance(source, Stream):
            reader = reader or source.open()
            while len(held := read_window(reader, self._window_rows(0), self.window_bytes, self._batch_rows)):
                stop = start + len(held)
                yield Window(np.arange(start, stop), self.sizes(held, 0, len(held), start), held, stop)
                start = stop
            return
        ids = np.arange(len(source)) if random is None else random.permutation(len(source))
        while start < len(ids):
            stop = min(start + self._window_rows(len(ids)), len(ids))
            if callable(self.window):
                sizes = self.sizes(source, start, stop, start)
            else:
                sizes = self._measure_all(source)[ids[start:stop]]
            yield Window(ids[start:stop], sizes, None, stop)
            start = stop

    def sizes(self, rows: IndexedRows, start: int, stop: int, first_id: int) -> Array:
        if not self.sort and isinstance(self.budget, Budget) and self.budget.max_tokens is None:
            return np.ones((stop - start, 2), np.int64)
        return self.sizer.measure(rows, start, stop, first_id, collate=self._is_limited)

    def chosen_budget(self) -> Budget:
        """Once some rows have been measured."""
        if not isinstance(self.budget, Budget):
            self.budget = self.budget(self.sizer)
        return self.budget

    def _tree(self, window: Window) -> tuple[Window, RowTree | None]:
        """Also gives the window, with its rows in the order that the tree's places count."""
        source, collator = self.source, self.sizer.collator
        if window.held is not None:
            return window, RowTree.of(window.held, collator)
        assert isinstance(source, IndexedRows)
        if len(source) not in self._trees:
            self._trees = {len(source): RowTree.of(source, collator)}
        if (tree := self._trees[len(source)]) is None:
            return window, None
        if len(window.ids) == len(source):
            return window._replace(ids=np.arange(len(source))), tree
        own = tree.own[np.argsort(tree.places)[window.ids]]  # These rows do not share.
        return window, RowTree(np.arange(len(own)), own, 0 * own)

    def _grouped(self, window: Window, random: np.random.Generator | None) -> tuple[Window, list[Ints], Ints | None]:
        """The places in each batch, and if rows have families, that of each place."""
        budget, tree = self.chosen_budget(), None
        if self._flattens and (self.sizer.collator.share or (budget.max_tokens and self.sizer.lengths is None)):
            window, tree = self._tree(window)
        if tree is None:
            return window, self.group(window.sizes, random), None
        packer = Packer(tree, budget.room(self.sizer.multiple), budget.max_rows, random)
        batches = packer.packs
        if (rows := budget.full_rows) > 1:
            places = np.concatenate(sorted(batches, key=len, reverse=True))
            batches = list(places[: len(places) - len(places) % rows].reshape(-1, rows))
        order = np.argsort([batch.min() for batch in batches]) if random is None else random.permutation(len(batches))
        return window, [batches[index] for index in order], packer.families

    def group(self, sizes: Array, random: np.random.Generator | None = None) -> list[Ints]:
        self.budget = self.chosen_budget()
        if self.budget.max_tokens is not None and not self.sizer.can_measure:
            raise BatchError(
                "max_tokens needs each row's length, but the rows hold no sequence of numbers. "
                "Tokenise them first, pass lengths=, or use batch_size=."
            )
        places: Any = np.arange(len(sizes))
        if random is not None and isinstance(self.source, Stream):
            places = random.permutation(places)
        # Before sorting, or the shortest rows would be dropped in every epoch.
        places = places[: len(places) - len(places) % self.budget.full_rows]
        if not len(places):
            return []
        packs = (self.sizer.packs or self.sizer.joins) and self.budget.max_tokens is not None
        if self.sort or packs:
            # Stable, so rows of one length stay in their shuffled order and meet other rows each epoch.
            keys = sizes[places, 0] * (sizes[:, 1].max() + 1) + sizes[places, 1]
            places = places[np.argsort(-keys, kind="stable")]
        if packs:
            lengths = sizes[places].prod(axis=1) if self._flattens else sizes[places, 1]
            order, bounds = self.budget.pack(lengths, self.sizer.multiple)
            places = places[order]
        else:
            bounds = self.budget.cut(sizes[places])
        batches = [places[start:stop] for start, stop in pairwise(bounds)]
        if random is not None and (self.sort or packs):
            return [batches[index] for index in random.permutation(len(batches))]
        if self.order == "input":
            return [batches[index] for index in np.minimum.reduceat(places, bounds[:-1]).argsort().tolist()]
        return shortest_first(batches, sizes) if self.order == "probe" else batches


def shortest_first(batches: list[Ints], sizes: Array) -> list[Ints]:
    """Of batches from the longest down, the last goes first, unless its rows have one token: they prove little."""
    places = (at for at in reversed(range(len(batches))) if sizes[batches[at][0], 1] not in (0, 1))
    first = next(places, len(batches) - 1)
    return batches[first : first + 1] + batches[:first] + batches[first + 1 :]


def _jobs(window: Window, batches: list[Ints], families: Ints | None, collator: Any) -> Iterator[Job]:
    for places in batches:
        job = Job.of(window.ids, places, window.held, collator)
        job.families = None if families is None else families[places]
        yield job
