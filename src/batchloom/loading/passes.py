"""One pass of a loader: this rank's jobs, and how far the caller has come."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from batchloom.core.errors import BatchError, count, warn
from batchloom.distributed.meeting import StepCounts
from batchloom.loading.plan import Job, Plan
from batchloom.loading.sources import Stream, UsersStream
from batchloom.loading.stream_marks import NO_MARKS, Marks, other_data, replayed_windows


class Place(NamedTuple):
    """How many batches of the epoch have been handed over, and what a stream had given by then."""

    batches: int = 0
    marks: Marks = NO_MARKS


class Share(NamedTuple):
    """Which batches are this rank's. With `is_part` all are, since its stream is its own."""

    rank: int = 0
    ranks: int = 1
    is_part: bool = False


class Pass:
    """The sampler takes `jobs`, perhaps far ahead of the batches that are handed over.

    Attributes:
        counts: Where the ranks say how many steps their streams have, if they are in touch.
    """

    def __init__(self, plan: Plan, epoch: int, share: Share, start: Place, counts: StepCounts | None = None) -> None:
        self._plan, self.epoch, self._share, self.counts = plan, epoch, share, counts
        self.start = self.place = start
        self._marks, self._marks_ahead = NO_MARKS, deque[Marks]()
        self._last_job: Job | None = None
        self._steps, self._left_over = 0, list[Job]()
        self.jobs = self._stream_jobs() if isinstance(plan.source, Stream) else self._indexed_jobs()

    @property
    def handed_over(self) -> int:
        return self.place.batches - self.start.batches

    def advance(self) -> None:
        marks = self._marks_ahead.popleft() if self._marks_ahead else self.place.marks
        self.place = Place(self.place.batches + 1, marks)

    def _indexed_jobs(self) -> Iterator[Job]:
        if self._share.ranks == 1:
            jobs = self._plan.jobs(self.epoch)
        else:
            windows = map(list, self._plan.jobs_by_window(self.epoch))
            jobs = (job for own in self._jobs_of_rank(windows) for job in own)
        return islice(jobs, self.start.batches, None)

    def _windows(self, bookmark: Marks | None) -> Iterator[list[Job]]:
        for jobs, marks, before in replayed_windows(self._plan, self.epoch, self.start.marks, bookmark):
            if before is not None and not self._left_over:
                bookmark = {**before, "steps": self._steps}
            self._marks = marks if bookmark is None else {**marks, "bookmark": bookmark}
            yield jobs

    def _stream_jobs(self) -> Iterator[Job]:
        """From the stream's own state if that gives the rows that were saved, and otherwise from its start."""
        if (bookmark := self.start.marks.get("bookmark")) is None:
            yield from self._jobs_from(None)
            return
        jobs = self._jobs_from(bookmark)
        try:
            first = list(islice(jobs, 1))
        except Exception:  # Whatever is wrong with the data itself shows again in the replay.
            assert isinstance(self._plan.source, UsersStream)
            self._plan.source.rewind()
            first = list(islice(jobs := self._jobs_from(None), 1))
            warn(
                "the stream's own state did not give the same rows again, as happens with a shuffle buffer, so it was "
                "read from its start. To resume at once, shuffle with the loader's shuffle= and window= instead."
            )
        yield from chain(first, jobs)

    def _jobs_from(self, bookmark: Marks | None) -> Iterator[Job]:
        steps = self._steps = 0 if bookmark is None else bookmark["steps"]
        is_part, self._left_over, windows = self._share.is_part, [], self._windows(bookmark)
        for own in windows if is_part else self._jobs_of_rank(windows):
            skip = max(self.start.batches - steps, 0)
            steps = self._steps = steps + len(own)
            self._last_job = own[-1] if own else self._last_job
            self._post(steps)
            for job in own[skip:]:
                self._marks_ahead.append(self._marks_of_part() if is_part else self._marks)
                yield job
            self._post(steps, is_reading=True)
        if steps < self.start.batches and not is_part:
            raise other_data(f"{self.start.batches:,} batches were done, and the stream now has only {steps:,}")
        self._post(steps, ending=[self._marks["rows"], self._marks["order"]])

    def _marks_of_part(self) -> Marks:
        """Any rank's state resumes every rank, so what it says of one rank's part names that rank."""
        return {**self._marks, "rank": self._share.rank} if "bookmark" in self._marks else NO_MARKS

    def _post(self, steps: int, **news: Any) -> None:
        if self.counts is not None:
            self.counts.post(steps, **news)

    def fillers(self) -> Iterator[Job]:
        """After the last batch: a filler for each further step that another rank's stream has."""
        if self.counts is None:
            return
        while self._last_job is not None and (more := self.counts.most(self.place.batches) - self.place.batches):
            yield from [_filler(self._last_job)] * more
        endings = self.counts.endings or []
        if not self._share.is_part and any(ending != endings[0] for ending in endings):
            raise BatchError(
                "the ranks' streams began alike and then differed, so rows were lost or repeated: they had "
                f"{', '.join(count(rows, 'row') for rows, _ in endings)}. Give every rank the same stream, or a part "
                "of its own."
            )

    def _jobs_of_rank(self, windows: Iterable[list[Job]]) -> Iterator[list[Job]]:
        """One rank's share of each window, in which every rank takes the same number of steps.

        Every rank plans the same batches and takes each `size`-th, so they need not talk.
        """
        rank, size, left_over = self._share.rank, self._share.ranks, self._left_over
        drops = self._plan.chosen_budget().drop_last
        for window in windows:
            jobs = [*left_over, *window]
            jobs = jobs if drops else _split_to_multiple(jobs, size)
            whole = len(jobs) - len(jobs) % size
            left_over[:] = jobs[whole:]
            yield jobs[rank:whole:size]
        if left_over and not drops:
            jobs = _split(left_over, size - len(left_over))
            yield [jobs[rank] if rank < len(jobs) else _filler(jobs[-1])]


def _filler(job: Job) -> Job:
    filler = job.only([0])
    filler.is_filler = True
    return filler


def _split_to_multiple(jobs: list[Job], size: int) -> list[Job]:
    missing = -len(jobs) % size
    return _split(jobs, missing) if missing and sum(job.pieces - 1 for job in jobs) >= missing else jobs


def _split(jobs: list[Job], more: int) -> list[Job]:
    """Up to `more` further batches, made by cutting those with the most rows into equal parts."""
    parts, pieces = [1] * len(jobs), [job.pieces for job in jobs]
    largest = [(-float(own), -place) for place, own in enumerate(pieces)] if more else []
    heapq.heapify(largest)
    for _ in range(more):
        place = -largest[0][1]
        if parts[place] == pieces[place]:
            break
        parts[place] += 1
        heapq.heapreplace(largest, (-pieces[place] / parts[place], -place))
    return [job if n == 1 else job.part(part, n) for job, n in zip(jobs, parts, strict=True) for part in range(n)]
