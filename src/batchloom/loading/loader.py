"""A `DataLoader` that batches by token budget, shares the batches among ranks and resumes within an epoch."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchloom.batching.collator import Collator
from batchloom.core.errors import BatchError, require_positive
from batchloom.distributed.ranks import Ranks
from batchloom.loading.fetching import CollateWithIds, RowFetcher, informed
from batchloom.loading.pass_checks import PassChecks
from batchloom.loading.plan import Budget, Job, Plan
from batchloom.loading.sizes import Lengths, RowSizer, check_lengths
from batchloom.loading.sources import Stream, open_source

STATE_VERSION = 1


def loader(
    data: Any,
    collator: Callable[[Any], Any] | None = None,
    *,
    max_tokens: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    shard: bool = False,
    group: Any = None,
    sort: bool | None = None,
    window: int | None = None,
    lengths: Lengths = None,
    **options: Any,
) -> Loader:
    """A `DataLoader` of batches, with `set_epoch`, `state_dict` and `load_state_dict`.

        for batch in loader(dataset, Collator(tokenizer), max_tokens=4096, shuffle=True): ...

    Args:
        data: A list or map-style dataset of rows, a `datasets.Dataset`, an Arrow table, or any iterable of rows.
        collator: A `Collator`, or any other `collate_fn`.
        max_tokens: The most tokens in a batch, padding included. A longer row runs alone.
        batch_size: The most rows in a batch. Give this, `max_tokens`, or both.
        shuffle: Draw the order from `seed` and the epoch. A stream is shuffled within each window.
        seed: The seed of the order.
        shard: Give this rank its share of the batches. All ranks must have the same data, and take as many steps.
        group: The process group to share among; by default all ranks.
        sort: Put rows of like length together. By default with `max_tokens`, and not with `batch_size` alone.
        window: Sort only this many rows at a time. By default all of them, or of a stream 1,024 or 64 MiB.
        lengths: What `max_tokens` counts: a field's name, a function of a row, or every row's length.
        **options: For `DataLoader`: `num_workers`, `pin_memory`, `persistent_workers` and the like.
    """
    require_positive(max_tokens=max_tokens, batch_size=batch_size, window=window)
    if max_tokens is None and batch_size is None:
        raise BatchError("loader needs to know how large a batch may be. Pass max_tokens= or batch_size=.")
    for name in ("sampler", "batch_sampler", "collate_fn", "drop_last", "in_order"):
        if name in options:
            raise BatchError(f"loader plans its own batches and gives every row once, so it takes no {name}=.")
    collator = Collator() if collator is None else collator
    source = open_source(data)
    check_lengths(lengths, source)
    collator = informed(collator, source)
    plan = Plan(
        source,
        RowSizer(collator, lengths),
        Budget(max_tokens, batch_size),
        sort=max_tokens is not None if sort is None else sort,
        order="shuffled" if shuffle else "input",
        seed=seed,
        window=window,
    )
    return Loader(plan, collator, _rank_and_size(group) if shard else (0, 1), **options)


class _BatchSampler:
    """This rank's jobs in one epoch, without the first `skip`."""

    def __init__(self, plan: Plan, rank: int, ranks: int) -> None:
        self.plan, self.rank, self.ranks, self.epoch, self.skip = plan, rank, ranks, 0, 0
        self._counts: dict[int, int] = {}

    def _all(self) -> Iterator[Job]:
        if self.ranks == 1:
            return self.plan.jobs(self.epoch)
        return _jobs_of_rank(map(list, self.plan.jobs_by_window(self.epoch)), self.rank, self.ranks)

    def __iter__(self) -> Iterator[Job]:
        return islice(self._all(), self.skip, None)

    def __len__(self) -> int:
        unshared = self.plan.count(self.epoch)
        if self.ranks > 1 and self.epoch not in self._counts:
            self._counts = {self.epoch: sum(1 for _ in self._all())}
        return unshared if self.ranks == 1 else self._counts[self.epoch]

    def describe(self) -> dict[str, Any]:
        return {**self.plan.describe(), "ranks": self.ranks}


class Loader(DataLoader[Any]):
    """What `loader` returns."""

    def __init__(self, plan: Plan, collator: Callable[[Any], Any], place: tuple[int, int], **options: Any) -> None:
        self.collator = collator
        self._jobs, self._fetcher = _BatchSampler(plan, *place), RowFetcher(plan.source)
        self._batches_done = 0
        self._resume_from = 0
        # With a generator of its own, starting an epoch draws nothing from the global one, so a resumed run stays in
        # step with an unbroken one.
        options.setdefault("generator", torch.Generator().manual_seed((plan.seed + place[0] * 2**32) % 2**63))
        super().__init__(self._fetcher, batch_sampler=self._jobs, collate_fn=CollateWithIds(collator), **options)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._jobs.skip = self._batches_done = self._resume_from
        self._resume_from = 0
        self._fetcher.prepare(self.collator)
        if self.num_workers or self.pin_memory:
            return self._count(super().__iter__())
        # The parent's iterator would do just this, but its profiling hooks take as long as a batch from Arrow does.
        return self._count(map(self.collate_fn, map(self._fetcher.__getitems__, self._jobs)))  # type: ignore[arg-type]

    def _count(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Batches count as done when they are handed over, however far ahead the workers are."""
        checks = PassChecks(self.collator)
        try:
            for batch in batches:
                checks.see(batch)
                self._jobs.plan.warn_if_past_budget(batch)
                self._batches_done += 1
                yield batch
        finally:
            checks.report()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order, and pass the epoch on to the collator and to a stream that takes it."""
        if epoch != self._jobs.epoch:
            self._batches_done = self._resume_from = 0
        self._jobs.epoch = int(epoch)
        source = self._jobs.plan.source
        for part in (self.collator, source.data if isinstance(source, Stream) else None):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]

    def state_dict(self) -> dict[str, Any]:
        """Where this loader is, as plain JSON values."""
        return {
            "version": STATE_VERSION,
            "epoch": self._jobs.epoch,
            "batches_done": self._batches_done,
            "plan": self._jobs.describe(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from the batch after the last one that the saved loader handed over."""
        if state.get("version") != STATE_VERSION:
            raise BatchError(
                f"this is not a loader state of version {STATE_VERSION}: its version is {state.get('version')!r}. "
                "If a newer batchloom wrote it, upgrade."
            )
        self._jobs.plan.keep_windows_of(state["plan"])
        here = self._jobs.describe()
        differences = [
            f"{name} was {saved!r} and is {here.get(name)!r}"
            for name, saved in state["plan"].items()
            if saved != here.get(name)
        ]
        if differences:
            raise BatchError(
                f"the state is of a loader with other batches, so rows would be lost or repeated: "
                f"{'; '.join(differences)}. Use the same data and options."
            )
        self.set_epoch(state["epoch"])
        self._batches_done = self._resume_from = state["batches_done"]


def _rank_and_size(group: Any) -> tuple[int, int]:
    """This rank and the number of ranks. Before the process group exists, the launcher's variables have them."""
    ranks = Ranks(group)
    if ranks.size == 1 and group is None and "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return ranks.rank, ranks.size


def _jobs_of_rank(windows: Iterable[list[Job]], rank: int, size: int) -> Iterator[Job]:
    """One rank's share of an epoch, in which every rank takes the same number of steps.

    Every rank plans the same batches and takes each `size`-th, so they need not talk.
    """
    left_over: list[Job] = []
    for window in windows:
        jobs = _split_to_multiple([*left_over, *window], size)
        whole = len(jobs) - len(jobs) % size
        yield from jobs[rank:whole:size]
        left_over = jobs[whole:]
    if left_over:
        jobs = _split(left_over, size - len(left_over))
        if rank >= len(jobs):
            filler = jobs[-1].only([0])
            filler.is_filler = True
        yield jobs[rank] if rank < len(jobs) else filler


def _split_to_multiple(jobs: list[Job], size: int) -> list[Job]:
    missing = -len(jobs) % size
    return _split(jobs, missing) if sum(map(len, jobs)) - len(jobs) >= missing else jobs


def _split(jobs: list[Job], more: int) -> list[Job]:
    """Up to `more` further batches, made by cutting those with the most rows into equal parts."""
    parts = [1] * len(jobs)
    largest = [(-float(len(job)), -place) for place, job in enumerate(jobs)] if more else []
    heapq.heapify(largest)
    for _ in range(more):
        place = -largest[0][1]
        if parts[place] == len(jobs[place]):
            break
        parts[place] += 1
        heapq.heapreplace(largest, (-len(jobs[place]) / parts[place], -place))
    return [
        job if n == 1 else job.only(range(part, len(job), n))
        for job, n in zip(jobs, parts, strict=True)
        for part in range(n)
    ]
