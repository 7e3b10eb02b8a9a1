"""Which rows run when: the data in windows, and each window's batches for this rank."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from batchloom.core.errors import BatchError, option
from batchloom.core.layout import Bools, Ints
from batchloom.distributed.lockstep import Lockstep
from batchloom.loading.fetching import Fetched, RowFetcher, informed
from batchloom.loading.pass_checks import PassChecks
from batchloom.loading.plan import Budget, Job, Plan, Window
from batchloom.loading.sizes import RowSizer
from batchloom.loading.sources import IndexedRows, Source, Stream, as_items
from batchloom.running.inputs.families import Families
from batchloom.running.inputs.prepared import Origin, PreparedBatch, Preparer
from batchloom.running.inputs.recording import RecordedStream, Recording
from batchloom.running.inputs.sharing import Sharing
from batchloom.running.options import Options

_SAMPLE_ROWS = 6


def default_budget(device: torch.device, threads: int, sizer: RowSizer, generates: bool) -> Budget:
    """On a CPU, batches that outgrow its caches are slower; a GPU needs far more to be busy."""
    if not sizer.saw_tokens:
        return Budget(None, 32 if device.type == "cpu" else 128)
    if generates:  # Each step of decoding reads all the weights for one token a row, so it pays to have many rows.
        return Budget(8192 if device.type == "cpu" else 65536, None)
    if device.type != "cpu":
        return Budget(16384, None, batch_cost=4096)
    return Budget(max(1024, 128 * threads), None, batch_cost=32 * threads)


class Schedule:
    """A window is a stretch of consecutive rows that are sorted and cut into batches together.

    Args:
        sharded: Whether each rank has a part of the data.
        growth: How many tokens a row grows by, and how many copies of it are alive at once.
        window_rows: Asked before each window, if the caller must bound how many finished rows it holds.
    """

    def __init__(
        self,
        source: Source,
        sharded: bool,
        preparer: Preparer,
        options: Options,
        lockstep: Lockstep,
        device: torch.device,
        growth: tuple[int, int],
        window_rows: Callable[[], int] | None,
    ) -> None:
        if sharded and isinstance(options.lengths, Sized) and not isinstance(options.lengths, str):
            raise BatchError("where each rank has a part of the data, lengths= must be a field's name or a function.")
        self.source, self.sharded, self._preparer, self._lockstep = source, sharded, preparer, lockstep
        self._collator, threads = preparer.collator.collate, lockstep.share(torch.get_num_threads())[0]
        self._max_tokens = options.max_tokens
        is_given = options.max_tokens is not None or options.batch_size is not None
        # `predict` runs batches in input order, to yield rows early. With checks they wait for the window's end anyway.
        is_sorted = options.batch_size != 1
        self._plan = Plan(
            source,
            RowSizer(self._collator, options.lengths, *growth),
            Budget(options.max_tokens, options.batch_size)
            if is_given
            else lambda sizer: default_budget(device, threads, sizer, growth[0] > 0),
            sort=is_sorted,
            order="probe" if window_rows is None or (options.check and is_sorted) else "input",
            window=window_rows,
        )
        self._sharing = Sharing(self._plan, lockstep, sharded, window_rows) if lockstep.ranks.size > 1 else None
        self.families: Families | None = None  # Set where prefixes can be shared.
        self._recording, self._is_recorded, self._may_read = Recording(), False, True
        self._checks = self._checks_before = PassChecks(self._collator)
        self._fetcher, self._jobs = RowFetcher(source), _Jobs()
        has_windows = self._sharing is not None or self._plan.window is not None
        self._loader: Any = None
        self._from_workers: Generator[PreparedBatch, None, None] | None = None
        self._window = Window(np.zeros(0, np.int64), np.zeros((0, 2), np.int64), None, 0)
        if options.num_workers:
            self._loader = DataLoader(
                self._fetcher,
                batch_sampler=self._jobs,
                collate_fn=preparer,  # type: ignore[arg-type]
                num_workers=options.num_workers,
                persistent_workers=has_windows,
                generator=torch.Generator().manual_seed(0),
            )

    def allow_rereading(self) -> None:
        """Before the first window: let `windows` be called again, for a stream too."""
        if isinstance(self.source, Stream):
            self.read_through(RecordedStream(self.source, self._recording))
            self._is_recorded = True

    def read_through(self, rows: Iterable[Any]) -> None:
        """Take a stream's rows from something that reads `source` and passes them on."""
        self.source = self._plan.source = Stream(rows)

    def keep_input_order(self) -> None:
        """From now on, batches are those of a plain `DataLoader`."""
        self._plan.sort, self._plan.order, self.families = False, "input", None

    def sample(self) -> PreparedBatch:
        """A few rows at even steps through the data, or through a stream's window, as one batch."""
        ids, _, held, _ = self._window
        ids = np.arange(len(self.source)) if isinstance(self.source, IndexedRows) else ids
        places = np.unique(np.linspace(0, len(ids) - 1, _SAMPLE_ROWS).round().astype(np.int64))
        return self._preparer.prepare(self._fetcher.__getitems__(Job.of(ids, places, held, self._collator)))

    def windows(self) -> Iterator[Window]:
        """From the first row on."""
        if not self._may_read:  # Reading it again might go on from where it was, and lose the rows before.
            raise BatchError(
                "the rows so far must be computed again, but they came from a stream and were not set aside. "
                f"Run again without {option('check', False)}, or pass a dataset that has a length."
            )
        self._may_read = isinstance(self.source, IndexedRows) or self._is_recorded
        self._checks = PassChecks(self._collator)
        for number, window in enumerate(self._windows()):
            if number:
                self._recording.spill()
            self._checks_before = self._checks
            yield window

    def _windows(self) -> Iterator[Window]:
        for window in (self._sharing or self._plan).windows():
            self._collator, self._window = informed(self._collator, window.held), window
            yield window

    def batches(self, window: Window, done: Bools | None) -> Iterator[PreparedBatch]:
        """This rank's batches, without the rows that are `done`. The rest are grouped as in an uninterrupted run."""
        wanted = None if done is None else ~(done.take(window.ids, mode="clip") & (window.ids < len(done)))
        shared, left = self._shared_groups(window, wanted)
        groups = self._groups(window, wanted, left)
        if self._sharing is not None:
            groups = self._sharing.own(groups, window.sizes)
        self._checks = copy.deepcopy(self._checks_before)  # A window may run twice, and its rows count once.
        batches = map(self._checked, self._prepared(window, [*shared, *groups], in_workers=self._loader is not None))
        return itertools.chain(
            map(self.for_sharing, itertools.islice(batches, len(shared))),
            itertools.chain.from_iterable(map(self._within_budget, batches)),
        )

    def _shared_groups(self, window: Window, wanted: Bools | None) -> tuple[list[Ints], Ints | None]:
        """This rank's batches that share prefixes, and the places of the other rows (`None` if no row shares)."""
        if self.families is None or not len(window.ids):
            return [], None
        source: Any = self.source if window.held is None else window.held
        places = np.arange(len(window.ids)) if wanted is None else np.flatnonzero(wanted)
        rank, ranks = (0, 1) if self.sharded else (self._lockstep.ranks.rank, self._lockstep.ranks.size)
        return self.families.plan(source, window, places, self._plan.chosen_budget(), rank, ranks)

    def for_sharing(self, batch: PreparedBatch) -> PreparedBatch:
        self._plan.sizer.saw_tokens = True  # A resumed run has measured no row yet.
        batch.budget = self._plan.chosen_budget()
        return batch

    def _checked(self, batch: PreparedBatch) -> PreparedBatch:
        self._checks.see(batch.batch)
        return batch

    def _within_budget(self, batch: PreparedBatch) -> list[PreparedBatch]:
        """The batch, or its halves if its rows came out longer than they were measured."""
        if self._max_tokens is None or not self._plan.sizer.passes(batch.batch, self._max_tokens, len(batch)):
            return [batch]
        halves = range(len(batch) // 2), range(len(batch) // 2, len(batch))
        return [part for half in halves for part in self._within_budget(batch.take(half))]

    def batches_of(self, groups: list[Ints]) -> Iterator[PreparedBatch | None]:
        """A batch of just these rows for each group, or `None` if they are another rank's.

        All ranks call this together. A stream is read up to the rows, and must allow rereading.
        """
        ids, held = np.concatenate([np.zeros(0, np.int64), *groups]), None
        if isinstance(self.source, Stream):
            wanted, last, ids, items = ids, max(self._lockstep.share(int(ids.max(initial=0)))), ids[:0], list[Any]()
            for window in self._windows():
                if window.held is not None and len(places := np.isin(window.ids, wanted).nonzero()[0]):
                    ids = np.append(ids, window.ids[places])
                    items += as_items(window.held.take(places.tolist()))
                if window.stop > last:
                    break
            held = Stream(items).open().read(len(ids))
        place_of = {row: place for place, row in enumerate(ids.tolist())}

        def prepared(rows: list[int]) -> PreparedBatch | None:
            if not place_of.keys() >= set(rows):
                return None
            job = Job.of(ids, np.array([place_of[row] for row in rows]), held, self._collator)
            return self._preparer.prepare(self._fetcher.__getitems__(job))

        return (prepared(group.tolist()) for group in groups)

    def _groups(self, window: Window, wanted: Bools | None, among: Ints | None = None) -> list[Ints]:
        among = np.arange(len(window.ids)) if among is None else among
        groups = [among[places] for places in self._plan.group(window.sizes[among])] if len(among) else []
        return groups if wanted is None else [rest for places in groups if len(rest := places[wanted[places]])]

    def _prepared(self, window: Window, groups: list[Ints], in_workers: bool) -> Iterator[PreparedBatch]:
        jobs: Iterator[Job] = (Job.of(window.ids, places, window.held, self._collator) for places in groups)
        if not in_workers:
            return map(self._preparer.prepare, map(self._fetcher.__getitems__, jobs))
        self._jobs.window, jobs = itertools.tee(jobs)
        self._from_workers = (self._with_origin(batch, job) for batch, job in zip(self._loader, jobs, strict=True))
        return self._from_workers

    def _with_origin(self, batch: PreparedBatch | None, job: Job) -> PreparedBatch:
        if batch is None:
            return self._preparer.prepare(self._fetcher.__getitems__(job))
        source = self.source if isinstance(self.source, IndexedRows) else None
        fetched = Fetched(list(job), job.rows or [], False, job.not_per_token)
        return batch.coming_from(Origin(self._preparer, fetched, source))

    def close(self) -> None:
        """Let go of the workers and the executor. A garbage collection comes late, and waits seconds for a worker."""
        if self._from_workers is not None:
            self._from_workers.close()
        self._loader = self.families = None

    def finish(self) -> None:
        """Compare the fields that all ranks' batches had, and report the rows that were cut."""
        self._checks.join(self._lockstep.share)
        self._checks.report()


class _Jobs:
    """The loader's `batch_sampler`, which outlives a window so that the workers can too."""

    window: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.window)
