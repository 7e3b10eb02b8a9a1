"""A `DataLoader` that batches by token budget, shares the batches among ranks and resumes within an epoch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from batchloom.batching.collator import Collator
from batchloom.core.errors import BatchError, require_positive, warn
from batchloom.distributed.agreement import differences
from batchloom.loading import version_1
from batchloom.loading.digest import digest_sample
from batchloom.loading.fetching import CollateWithIds, RowFetcher, informed
from batchloom.loading.pass_checks import PassChecks
from batchloom.loading.passes import Pass, Place
from batchloom.loading.plan import Budget, Job, Plan
from batchloom.loading.sharding import Sharding
from batchloom.loading.sizes import Lengths, RowSizer, check_lengths
from batchloom.loading.sources import IndexedRows, Stream, open_source, tell_epoch
from batchloom.loading.stream_marks import NO_MARKS, other_data

STATE_VERSION = 2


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
    drop_last: bool = False,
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
        shard: Give this rank its share of the batches. All ranks take as many steps. They must have the same data
            and options, which they compare.
        group: The process group to share among; by default all ranks.
        sort: Put rows of like length together. By default with `max_tokens`, and not with `batch_size` alone.
        window: Sort only this many rows at a time. By default all of them, or of a stream 1,024 or 64 MiB.
        lengths: What `max_tokens` counts: a field's name, a function of a row, or every row's length.
        drop_last: Leave out the rows that do not fill a last batch of `batch_size`, unless `max_tokens` is given, and
            the batches that do not go round all ranks.
        **options: For `DataLoader`: `num_workers`, `pin_memory`, `persistent_workers` and the like.
    """
    require_positive(max_tokens=max_tokens, batch_size=batch_size, window=window)
    if max_tokens is None and batch_size is None:
        raise BatchError("loader needs to know how large a batch may be. Pass max_tokens= or batch_size=.")
    for name in ("sampler", "batch_sampler", "collate_fn", "in_order"):
        if name in options:
            raise BatchError(f"loader plans its own batches, so it takes no {name}=.")
    collator = Collator() if collator is None else collator
    source = open_source(data)
    check_lengths(lengths, source)
    collator = informed(collator, source)
    plan = Plan(
        source,
        RowSizer(collator, lengths),
        Budget(max_tokens, batch_size, drop_last=bool(drop_last)),
        sort=max_tokens is not None if sort is None else sort,
        order="shuffled" if shuffle else "input",
        seed=seed,
        window=window,
    )
    return Loader(plan, collator, Sharding(plan, shard, group), **options)


class _BatchSampler:
    """This rank's jobs in one epoch: those of the pass that is `starting`, and for anyone else all of them."""

    def __init__(self, plan: Plan, sharding: Sharding) -> None:
        self.plan, self.sharding, self.epoch = plan, sharding, 0
        self.starting: Pass | None = None
        self._counts: dict[int, int] = {}

    def __iter__(self) -> Iterator[Job]:
        return (self.starting or Pass(self.plan, self.epoch, self.sharding.share, Place())).jobs

    def __len__(self) -> int:
        unshared, share = self.plan.count(self.epoch), self.sharding.share
        if share.ranks > 1 and self.epoch not in self._counts:
            self._counts = {self.epoch: sum(1 for _ in Pass(self.plan, self.epoch, share, Place()).jobs)}
        return unshared if share.ranks == 1 else self._counts[self.epoch]

    def follow(self, plan: Plan) -> None:
        if plan is not self.plan:
            self.plan, self._counts = plan, {}

    def describe(self, plan: Plan) -> dict[str, Any]:
        share = self.sharding.share
        return {**plan.describe(), "ranks": share.ranks, **({"parts": True} if share.is_part else {})}


class Loader(DataLoader[Any]):
    """What `loader` returns."""

    def __init__(self, plan: Plan, collator: Callable[[Any], Any], sharding: Sharding, **options: Any) -> None:
        self.collator, self._plan, self._sharding, self._options = collator, plan, sharding, options
        self._jobs, self._fetcher = _BatchSampler(plan, sharding), RowFetcher(plan.source)
        self._place = self._resume_from = Place()
        self._end: Place | None = None  # Where the last pass that was read to its end stopped.
        self._live: list[Pass] = []
        self._digests: dict[int, dict[str, str]] = {}
        # With a generator of its own, starting an epoch draws nothing from the global one, so a resumed run stays in
        # step with an unbroken one.
        self._own_generator = options.get("generator") is None
        if self._own_generator:
            options["generator"] = torch.Generator()
        super().__init__(self._fetcher, batch_sampler=self._jobs, collate_fn=CollateWithIds(collator), **options)
        self._seed_workers()

    def _seed_workers(self) -> None:
        """By the place too, or a run that restarts would draw again what its first epoch drew."""
        if self._own_generator:
            place = [self._jobs.plan.seed % 2**64, self._sharding.share.rank, self._jobs.epoch, self._place.batches]
            self._options["generator"].manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._fetcher.prepare(self.collator)
        self._sharding.compare()
        epoch, counts = self._jobs.epoch, None
        # Ranks do not compare a pass that runs inside another. A pass that gave only one batch does not count.
        if all(other.handed_over <= 1 or other.epoch != epoch for other in self._live):
            counts = self._sharding.step_counts(epoch)
        own = Pass(self._jobs.plan, epoch, self._sharding.share, self._resume_from, counts)
        # The parent's iterator would do just this, but its profiling hooks take as long as a batch from Arrow does.
        batches = self._in_workers(own) if self.num_workers or self.pin_memory else self._collated(own.jobs)
        unfinished = Place() if self._place is self._end else self._place
        if not self._live:
            self._place = own.start
        return self._count(own, chain(batches, self._collated(own.fillers())), unfinished)

    def _collated(self, jobs: Iterator[Job]) -> Iterator[Any]:
        return (self.collate_fn(self._fetcher.__getitems__(job)) for job in jobs)  # type: ignore[arg-type]

    def _in_workers(self, own: Pass) -> Iterator[Any]:
        self._jobs.starting = own
        try:
            if self.persistent_workers and self._live:  # They are busy, and starting them over would end that pass.
                options = {**self._options, "persistent_workers": False}
                return iter(DataLoader(self._fetcher, batch_sampler=self._jobs, collate_fn=self.collate_fn, **options))
            return super().__iter__()
        finally:
            self._jobs.starting = None

    def _count(self, own: Pass, batches: Iterator[Any], before: Place) -> Iterator[Any]:
        """Batches count as done when they are handed over, however far ahead the workers are.

        A look at the first batch, as by `next(iter(loader))`, moves neither the place to resume from nor that of an
        unfinished pass, which was `before`. Nor does any pass that is dropped while another is under way.
        """
        checks, is_nested = PassChecks(self.collator), bool(self._live)
        self._live.append(own)
        try:
            for batch in batches:
                checks.see(batch)
                self._jobs.plan.warn_if_past_budget(batch)
                own.advance()
                if not (is_nested and own.handed_over == 1 and before.batches > own.place.batches):
                    self._move_to(own, has_resumed=own.handed_over > 1)
                yield batch
            self._move_to(own, has_resumed=True)
            self._end = own.place
        finally:
            self._live.remove(own)
            is_a_look = own.handed_over <= 1 and own.place is not self._end
            is_aside = is_a_look or any(other.place is before for other in self._live)
            if is_aside and self._place is own.place and before.batches > own.place.batches:
                self._place = before
            self._sharding.leave(own, is_last=not self._live)
            checks.report()

    def _move_to(self, own: Pass, has_resumed: bool) -> None:
        if own.epoch == self._jobs.epoch:
            self._place = own.place
            if has_resumed and own.start is self._resume_from:
                self._resume_from = Place()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order, and pass the epoch on to the collator and to a stream that takes it."""
        if epoch != self._jobs.epoch:
            self._jobs.epoch, self._place, self._resume_from = int(epoch), Place(), Place()
            self._seed_workers()
            # Other data keeps a plan of version 1, since schedules and trainers count on the loader's length.
            if isinstance(self._plan.source, Stream):
                self._jobs.follow(self._plan)
        for part in (self.collator, self._jobs.plan.source):
            tell_epoch(part, epoch)

    def _digest_data(self) -> dict[str, str]:
        """Only of rows that are at hand. Those that a dataset makes may rightly differ after a restart."""
        source = self._jobs.plan.source
        if not isinstance(source, IndexedRows) or not source.is_stored:
            return {}
        if self._jobs.epoch not in self._digests:
            self._digests = {self._jobs.epoch: digest_sample(source)}
        return self._digests[self._jobs.epoch]

    def state_dict(self) -> dict[str, Any]:
        """Where this loader is, as plain JSON values."""
        return {
            "version": STATE_VERSION if self._jobs.plan is self._plan else 1,
            "epoch": self._jobs.epoch,
            "batches_done": self._place.batches,
            "plan": self._jobs.describe(self._jobs.plan),
            "data": dict(self._digest_data()),
            "stream": copy.deepcopy(self._place.marks),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from the batch after the last one that the saved loader handed over."""
        if state.get("version") not in (1, STATE_VERSION):
            raise BatchError(
                f"this is not a loader state of version 1 or {STATE_VERSION}: its version is {state.get('version')!r}. "
                "If a newer batchloom wrote it, upgrade."
            )
        self._sharding.compare()
        plan, done, is_stream = self._plan, state["batches_done"], isinstance(self._plan.source, Stream)
        if state["version"] == 1 and (is_stream or self._changes(state["plan"], plan)):
            plan = version_1.plan_like(plan)
        if changes := self._changes(state["plan"], plan):
            raise BatchError(
                f"the state is of a loader with other batches, so rows would be lost or repeated: "
                f"{'; '.join(changes)}. Use the same data and options."
            )
        if done and (names := list(differences([state.get("data", {}), self._digest_data()]))):
            raise other_data(f"the rows differ in {names}")
        if plan is not self._plan and not is_stream:
            warn(
                "the state is from an earlier batchloom, which measured these rows wrongly. This loader keeps its "
                "batches, which may not fit max_tokens. A new loader that loads no state has the right ones."
            )
        self.set_epoch(state["epoch"])
        self._jobs.follow(plan)
        marks, rank = state.get("stream", NO_MARKS), self._sharding.share.rank
        self._place = self._resume_from = Place(done, marks if done and marks.get("rank", rank) == rank else NO_MARKS)
        self._seed_workers()

    def _changes(self, saved: Mapping[str, Any], plan: Plan) -> list[str]:
        here, saved = self._jobs.describe(plan), {"parts": None, "drop_last": None, "share": None, **saved}
        return [f"{name} was {was!r} and is {here.get(name)!r}" for name, was in saved.items() if was != here.get(name)]
