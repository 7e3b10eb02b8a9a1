"""What a loader's state says of the stream so far, so that it is not resumed on another."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from batchloom.core.errors import BatchError
from batchloom.distributed.agreement import differences
from batchloom.loading.bookmarks import Reading
from batchloom.loading.digest import digest_fields
from batchloom.loading.plan import Job, Plan

Marks = Mapping[str, Any]
NO_MARKS: Marks = {"windows": 0, "rows": 0, "order": 0, "fields": {}}
# A window's jobs, the checksums up to its end, and the bookmark at its start if the stream has a state.
Marked = tuple[list[Job], Marks, Marks | None]
# To digest every batch would take as long as collating it, and in the main process.
_ONE_BATCH_IN = 16


def other_data(how: str) -> BatchError:
    return BatchError(
        f"the state is of a loader over other data, so rows would be lost or repeated: {how}. "
        "Use the same data, in the same order."
    )


def marked_windows(plan: Plan, epoch: int, bookmark: Marks | None = None) -> Iterator[Marked]:
    """The checksums are of every batch's ids, and of some batches' rows."""
    reading = Reading(plan, epoch, bookmark)
    marks, before = NO_MARKS if bookmark is None else bookmark["marks"], None
    for jobs in map(list, plan.jobs_by_window(epoch, reading.cursor)):
        ids = np.array([row for job in jobs for row in (*job, -1)], "<i8")
        fields = dict(marks["fields"])
        for job in jobs[:: _ONE_BATCH_IN if marks["windows"] else 1]:
            for name, digest in digest_fields(job.rows).items():
                fields[name] = zlib.crc32(digest.encode(), fields.get(name, 0))
        marks = {
            "windows": marks["windows"] + 1,
            "rows": marks["rows"] + len(ids) - len(jobs),
            "order": zlib.crc32(ids.tobytes(), marks["order"]),
            "fields": fields,
        }
        after = reading.bookmark()
        yield jobs, marks, before
        before = after and {**after, "marks": marks}


def replayed_windows(plan: Plan, epoch: int, saved: Marks, bookmark: Marks | None) -> Iterator[Marked]:
    """`marked_windows`, refused before any window is given that the saved loader had not reached."""
    marks = NO_MARKS
    for jobs, marks, before in marked_windows(plan, epoch, bookmark):
        if marks["windows"] == saved["windows"]:
            if marks["rows"] != saved["rows"]:
                raise other_data(f"{saved['rows']:,} rows had been read, and the stream now gives {marks['rows']:,}")
            differing = set(differences([saved["fields"], marks["fields"]]))
            if differing and bookmark is None:
                differing = differing - _drawn(plan, epoch, jobs, marks)
            if marks["order"] != saved["order"] or differing:
                raise other_data(f"the stream's first {saved['rows']:,} rows are not the same")
        yield jobs, marks, before
    if marks["windows"] < saved["windows"]:
        raise other_data(f"{saved['rows']:,} rows had been read, and the stream now ends after {marks['rows']:,}")


def _drawn(plan: Plan, epoch: int, jobs: list[Job], marks: Marks) -> set[str]:
    """The fields that each replay draws anew, as augmentation does, if another field shows the rows to be the same."""
    if isinstance(plan.source.data, Iterator):
        return set()
    again = next(islice(marked_windows(plan, epoch), marks["windows"] - 1, None), (None, NO_MARKS))[1]
    drawn = set(differences([marks["fields"], again["fields"]]))
    telling = differences([digest_fields(job.only([row]).rows) for job in jobs[:8] for row in range(len(job))])
    return drawn if telling.keys() - drawn else set()
