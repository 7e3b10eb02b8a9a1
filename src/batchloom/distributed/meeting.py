"""Asking after the other ranks where they may never come, as when one rank alone looks into a loader.

A collective would hang there, or be taken for another. So this goes through the process group's key-value store.
"""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from batchloom.distributed.ranks import Ranks

# How long to wait for ranks that are busy with something else, and for those that have not begun a pass that is over.
MEETING_SECONDS, PASS_SECONDS = 20.0, 5.0
_MEETING, _STEPS = "batchloom/meeting", "batchloom/steps"


def _store_of(ranks: Ranks) -> Any:
    group: Any = dist.group.WORLD if ranks.group is None else ranks.group
    return group.get_group_store()


def _polling() -> Iterator[float]:
    """The seconds waited so far, at growing intervals."""
    started = time.monotonic()
    while True:
        yield (waited := time.monotonic() - started)
        time.sleep(min(0.001 + waited / 10, 0.25))


def meet(ranks: Ranks) -> int | None:
    """The number of this meeting if every rank comes to it, so that collectives may follow. All get the same answer."""
    store = _store_of(ranks)
    number = next(number for number in itertools.count() if not store.check([f"{_MEETING}/{number}"]))
    outcome, arrivals = f"{_MEETING}/{number}", f"{_MEETING}/{number}/arrivals"
    if store.add(arrivals, 1) == ranks.size:
        store.compare_set(outcome, "", "met")
    next(waited for waited in _polling() if store.check([outcome]) or waited > MEETING_SECONDS)
    return number if store.compare_set(outcome, "", "missed") == b"met" else None


class StepCounts:
    """How many steps each rank's pass over a stream has, as far as it has been read. Only an ended rank ever waits."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        self._store, self._keys = _store_of(ranks), [f"{_STEPS}/{name}/{rank}" for rank in range(ranks.size)]
        self._own = self._keys[ranks.rank]
        self.endings: list[Any] | None = None

    def post(self, steps: int, *, is_reading: bool = False, ending: Any = None) -> None:
        """`is_reading` says that more is about to be known. `ending` says what the stream held, once it is over."""
        self._store.set(self._own, json.dumps([steps, is_reading, ending]))

    def withdraw(self) -> None:
        with suppress(RuntimeError):  # A dropped iterator may be collected after the group has gone.
            self._store.set(self._own, "null")

    def most(self, done: int) -> int:
        """The most steps that any rank has, as soon as that is over `done`, all have ended, or they are elsewhere."""
        last, since = None, 0.0
        for waited in _polling():
            texts = self._store.multi_get(self._keys) if self._store.check(self._keys) else ["null"]
            if None in (posts := list(map(json.loads, texts))):
                patience = PASS_SECONDS  # Ranks that train together have all begun, since they took the last step.
            elif (most := max(steps for steps, _, _ in posts)) > done:
                return int(most)
            elif all(ending is not None for _, _, ending in posts):
                self.endings = [ending for _, _, ending in posts]
                break
            else:
                is_reading = any(is_reading for _, is_reading, _ in posts)
                patience = self._store.timeout.total_seconds() if is_reading else MEETING_SECONDS
            last, since = posts, since if posts == last else waited
            if waited - since > patience:
                break
        return done
