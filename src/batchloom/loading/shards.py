"""One rank's share of a training epoch, in which every rank takes the same number of steps."""

from __future__ import annotations

import heapq
import os
from collections.abc import Iterable, Iterator
from typing import Any

from batchloom.distributed.ranks import Ranks
from batchloom.loading.plan import Job


def place_among_ranks(group: Any) -> tuple[int, int]:
    """This rank and the number of ranks. Before the process group exists, the launcher's variables have them."""
    ranks = Ranks(group)
    if ranks.size == 1 and group is None and "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return ranks.rank, ranks.size


def own_jobs(windows: Iterable[list[Job]], rank: int, size: int) -> Iterator[Job]:
    """Every rank plans the same batches and takes each `size`-th, so they need not talk."""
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
