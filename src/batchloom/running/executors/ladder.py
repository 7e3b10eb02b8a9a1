"""The executor that chooses how rows are put together, and goes down a rung when a way proves wrong."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batchloom.core.errors import BatchError, option, warn
from batchloom.loading.plan import Budget
from batchloom.running.executors.base import (
    CannotBatchError,
    CoupledLossError,
    NotSharedError,
    Pending,
    Rows,
    SharingExecutor,
)
from batchloom.running.executors.check import ChangedError, Check
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.recovery import Recovery
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.unbatch.infer_axes import NoStrideError, UnknownAxisError


class Rung(NamedTuple):
    """`split` gives the batches in which a collator's batch runs. `cost` ends the warning on falling to this rung."""

    name: str
    split: Callable[[PreparedBatch], list[PreparedBatch]]
    cost: str = ""


def _padded(batch: PreparedBatch) -> list[PreparedBatch]:
    """A pack's rows, in padded batches that are no larger than the pack."""
    if batch.batch.packing is None or len(batch) == 1:
        return [batch]
    return batch.unpacked().within(Budget(batch.axes.pack_width, None))


def _equal_shapes(batch: PreparedBatch) -> list[PreparedBatch]:
    return [part.unpadded(rows) for part in _padded(batch) for rows in _grouped(part.shapes())]


def _alone(batch: PreparedBatch) -> list[PreparedBatch]:
    return [batch.unpadded([position]) for position in range(len(batch))]


def _grouped(keys: Sequence[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return list(groups.values())


_IF_NEED_BE = "or one at a time if that fails too"
SHARED, PACKED, PADDED, EQUAL_SHAPES, ALONE, AS_GIVEN = RUNGS = (
    # It has an executor of its own. Rows which that one does not take run as the collator made them.
    Rung("shared", lambda batch: [batch]),
    Rung("packed", lambda batch: [batch]),
    Rung("padded", _padded, f"rows run padded, {_IF_NEED_BE}. The padding takes extra time"),
    Rung(
        "equal shapes",
        _equal_shapes,
        f"rows run without padding, beside rows of equal shape only, {_IF_NEED_BE}. That takes a pass for each shape",
    ),
    Rung("alone", _alone, "rows run one at a time. That takes a pass for each row"),
    # Only for a loss that compares the rows of a batch, and so has no value for a row alone.
    Rung("as given", lambda batch: [batch], "your batches are kept, and each row gets the loss of its batch"),
)


class Ladder:
    """No row comes out before the checks that its batch calls for have passed.

    Attributes:
        rung: How rows run now.
        reason: Why it last went down.
        last_notice: Why sharing stopped, to warn of after the run. If a bad row was the cause, its error comes first.
        doubts_earlier_rows: Whether a check has failed since the caller last cleared this. The rows that came out
            before were then made in a way that has proved wrong, and the caller must have them computed again.
    """

    def __init__(self, executor: ForwardExecutor, check: bool, top: SharingExecutor | None = None) -> None:
        self._top = top
        self._executor, self._inner, self._checks = executor, Recovery(executor, executor.model), check
        self._given: deque[PreparedBatch] = deque()
        self._parts: deque[PreparedBatch] = deque()
        self._pending, self._ready = Pending(), deque[Rows]()
        self.reason, self.last_notice, self.doubts_earlier_rows = "", "", False
        self._unshared = PACKED if executor.collator.packs else PADDED
        self._enter(EQUAL_SHAPES if executor.model.reads_last_position else SHARED if top else self._unshared)

    @property
    def plain_rung(self) -> Rung:
        """How rows run that do not share."""
        return self._unshared if self.rung is SHARED else self.rung

    @property
    def may_fail(self) -> bool:
        return self._check is not None or self.rung is SHARED

    def submit(self, batch: PreparedBatch) -> None:
        self._given.append(batch)

    def finished(self, wait: bool) -> Iterator[Rows]:
        while True:
            try:
                if not self._make_ready(wait):
                    return
            except (CannotBatchError, UnknownAxisError) as error:
                self._fall(error)
            except Exception:
                self._take_back()
                self._enter(self.rung)  # This makes a new check, so that the old one's row is dropped too.
                raise
            else:
                yield self._pending.finish(self._ready.popleft())

    def drop(self) -> None:
        """Forget the rows that have not come out yet."""
        with suppress(CannotBatchError):
            deque(self._inner.finished(wait=True), maxlen=0)
        self._take_back()

    def go_down(self, name: str, reason: str | None) -> None:
        """Move to the rung of this name, unless already there or lower. Only the first reason gives a warning."""
        rung = next(rung for rung in RUNGS if rung.name == name)
        if RUNGS.index(rung) > RUNGS.index(self.rung):
            is_first, self.reason = not self.reason, reason or self.reason
            self._enter(rung)
            if reason and is_first and rung is not AS_GIVEN:  # The loop warns of that rung, or refuses it.
                unchecked = f" {option('check', False)} keeps the speed, and the differences."
                warn(f"{reason}, so {rung.cost}.{unchecked * self.doubts_earlier_rows}")

    def use_checks(self, checks: bool) -> None:
        self._checks = checks
        self._enter(self.rung)

    def _enter(self, rung: Rung) -> None:
        self._top = self._top if rung is SHARED else None
        self.rung, self._executor.losses.is_of_the_batch = rung, rung is AS_GIVEN
        self._check = Check(self._executor, self._inner) if self._checks and rung is not ALONE else None

    def _make_ready(self, wait: bool) -> bool:
        while not self._ready:
            has_more = bool(self._parts or self._given)
            if self._top and (rows := next(self._top.finished(wait and not has_more), None)) is not None:
                self._ready.append(rows)
            elif (rows := next(self._inner.finished(wait and not has_more), None)) is not None:
                self._ready.append(rows)
                batch = self._pending.batch_of(rows.row_ids[0])
                self._require_whole(batch, rows)
                if self._check is not None and (position := self._check.suspect(batch, rows)) is not None:
                    self._ready.extend(self._inner.finished(wait=True))
                    self._check.compare_alone(batch, [rows], [position])
            elif self._parts:
                self._start(self._parts.popleft())
            elif self._given:
                self._sort(self._given[0])
                self._given.popleft()
            else:
                return False
        return True

    def _sort(self, batch: PreparedBatch) -> None:
        """Give the top rung's executor the rows that it can run. Split the others as the rung requires, to run next."""
        is_taken = self._top.can_run(batch) if self._top and batch.may_share else np.zeros(len(batch), bool)
        own, others = (
            batch if rows.all() else batch.take(np.flatnonzero(rows).tolist()) if rows.any() else None
            for rows in (is_taken, ~is_taken)
        )
        wholes = [] if others is None else [others] if batch.budget is None else others.within(batch.budget)
        parts = [part for whole in wholes for split in self.rung.split(whole) for part in self._apart(split)]
        if self._top and own is not None:
            self._ready.extend(self._inner.finished(wait=True))  # Its checks may need the executor.
            own.budget = batch.budget
            self._pending.add(own)
            self._top.submit(own)
        self._parts.extend(parts)

    def _require_whole(self, batch: PreparedBatch, rows: Rows) -> None:
        if self.rung is AS_GIVEN and len(rows.row_ids) < len(batch):
            raise CannotBatchError("a batch does not fit in memory")

    def _apart(self, batch: PreparedBatch) -> list[PreparedBatch]:
        keys = self._executor.groups(batch) if len(batch) > 1 and self.rung is not AS_GIVEN else None
        if keys is None or len(set(keys)) == 1:
            return [batch]
        return [(batch.unpadded if self.rung is EQUAL_SHAPES else batch.take)(rows) for rows in _grouped(keys)]

    def _start(self, batch: PreparedBatch) -> None:
        self._pending.add(batch)
        if self._check is None or not self._check.is_due(batch):
            self._inner.submit(batch)
            return
        self._ready.extend(self._inner.finished(wait=True))
        self._inner.submit(batch := replace(batch, is_checked=True))
        results = list(self._inner.finished(wait=True))
        self._require_whole(batch, results[0])
        self._check.verify(batch, results)
        self._ready.extend(results)

    def _take_back(self) -> list[PreparedBatch]:
        unfinished = [*self._pending.take_back(), *self._parts, *self._given]
        if self._top:
            self._top.drop()
        for queue in (self._ready, self._parts, self._given):
            queue.clear()
        return unfinished

    def _fall(self, error: CannotBatchError | UnknownAxisError) -> None:
        unfinished, options = self._take_back(), self._executor.options
        if isinstance(error, NotSharedError) and self._top:
            notice = f"{self._top.cost}: {error}."
            self._given.extend(unfinished)
            self.doubts_earlier_rows |= error.is_wrong
            self._enter(self._unshared)
            if error.is_sudden:
                self.last_notice = notice
            elif error.is_wrong or options.share:
                warn(notice)
            return
        if isinstance(error, NoStrideError) and self.rung is not ALONE:
            self.doubts_earlier_rows |= error.is_wrong
            error = CannotBatchError(f"an axis of the output {error.field!r} follows the input by no fixed stride")
        if isinstance(error, UnknownAxisError):
            if self.rung in (ALONE, AS_GIVEN) or (options.takes_axes and self._executor.collator.is_ours):
                raise error
            reason = f"the output {error.field!r} has an axis whose padding cannot be told from its values"
            error = CannotBatchError(reason, needs_alone=True)
        if self.rung is AS_GIVEN:
            raise BatchError(
                f"{error}. The rows cannot run in another way, since {CoupledLossError()}. "
                f"Lower {option('batch_size')}, or get the loss and the other outputs in two calls."
            )
        if isinstance(error, ChangedError) and options.wants_loss:
            try:  # Alone, a loss that compares rows would pass every check, and mean nothing.
                self._executor.losses.examine(unfinished[0])
            except CoupledLossError as coupled:
                error = coupled
        self._given.extend(unfinished)
        self.doubts_earlier_rows |= isinstance(error, (ChangedError, CoupledLossError))
        lower = AS_GIVEN if isinstance(error, CoupledLossError) else RUNGS[RUNGS.index(self.plain_rung) + 1]
        self.go_down((ALONE if error.needs_alone else lower).name, str(error))
