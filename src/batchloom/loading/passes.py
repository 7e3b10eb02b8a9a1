"""One pass of a loader: this rank's jobs, and how far the caller has come."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from batchloom.core.errors import BatchError, count
from batchloom.distributed.meeting import StepCounts
from batchloom.loading.plan import Job, Plan
from batchloom.loading.sources import Stream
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
            jobs = (job for own in _jobs_of_rank(windows, self._share) for job in own)
        return islice(jobs, self.start.batches, None)

    def _windows(self) -> Iterator[list[Job]]:
        for jobs, marks in replayed_windows(self._plan, self.epoch, self.start.marks):
            self._marks = marks
            yield jobs

    def _stream_jobs(self) -> Iterator[Job]:
        steps, is_part = 0, self._share.is_part
        for own in self._windows() if is_part else _jobs_of_rank(self._windows(), self._share):
            skip, steps = max(self.start.batches - steps, 0), steps + len(own)
            self._last_job = own[-1] if own else self._last_job
            self._post(steps)
            for job in own[skip:]:
                # Any rank's state resumes every rank, so it cannot speak of one rank's part.
                self._marks_ahead.append(NO_MARKS if is_part else self._marks)
                yield job
            self._post(steps, is_reading=True)
        if steps < self.start.batches and not is_part:
            raise other_data(f"{self.start.batches:,} batches were done, and the stream now has only {steps:,}")
        self._post(steps, ending=[self._marks["rows"], self._marks["order"]])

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


def _filler(job: Job) -> Job:
    filler = job.only([0])
    filler.is_filler = True
    return filler


def _jobs_of_rank(windows: Iterable[list[Job]], share: Share) -> Iterator[list[Job]]:
    """One rank's share of each window, in which every rank takes the same number of steps.

    Every rank plans the same batches and takes each `size`-th, so they need not talk.
    """
    rank, size, left_over = share.rank, share.ranks, list[Job]()
    for window in windows:
        jobs = _split_to_multiple([*left_over, *window], size)
        whole = len(jobs) - len(jobs) % size
        yield jobs[rank:whole:size]
        left_over = jobs[whole:]
    if left_over:
        jobs = _split(left_over, size - len(left_over))
        yield [jobs[rank] if rank < len(jobs) else _filler(jobs[-1])]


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
