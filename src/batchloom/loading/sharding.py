"""A loader's place among the ranks, which deal out their batches unseen and so must plan the same ones."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from batchloom.core.errors import warn
from batchloom.distributed.agreement import require_same
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.meeting import StepCounts, meet
from batchloom.distributed.ranks import Ranks
from batchloom.loading.digest import same_draws
from batchloom.loading.passes import Pass, Share
from batchloom.loading.plan import STREAM_WINDOW_ROWS, Plan
from batchloom.loading.same_data import require_same_rows, streams_differ
from batchloom.loading.sources import UsersStream

_ADVICE = "shard=True takes the same data on every rank. Seed what varies, or leave it out if each has a part already."


class Sharding:
    """The ranks compare their loaders when they make them, so that afterwards any rank may iterate by itself."""

    def __init__(self, plan: Plan, shard: bool, group: Any) -> None:
        self._plan, self._group = plan, group
        self.share = Share(*_rank_and_size(group)) if shard else Share()
        self._is_due = self.share.ranks > 1
        self._meeting: int | None = None
        self._passes = Counter[int]()
        self.compare()

    def compare(self) -> None:
        """Once, as soon as there is a process group."""
        if not self._is_due or (ranks := Ranks(self._group)).size != self.share.ranks:
            return
        self._is_due = False
        self._meeting = meet(ranks)
        if self._meeting is None:
            warn(
                "the other ranks did not make this loader at the same time, so its seed and data are not compared "
                "with theirs. Make it on every rank after a barrier, or leave out shard=True."
            )
            return
        lockstep, source = Lockstep(ranks), self._plan.source
        with lockstep.guard():
            require_same_rows(source, lockstep, _ADVICE)
            with same_draws():  # Rows whose lengths are drawn at random must still be planned alike.
                described = self._plan.describe()
            if not described["shuffle"]:
                del described["seed"]
            require_same(lockstep, described, "They would plan other batches, and lose some rows and repeat others.")
            is_part = isinstance(source, UsersStream) and streams_differ(source, STREAM_WINDOW_ROWS, lockstep)
        if is_part:
            warn("the ranks' streams differ, so each is taken as that rank's part of the data, and is not shared out.")
            self.share = self.share._replace(is_part=True)

    def step_counts(self, epoch: int) -> StepCounts | None:
        """For the pass that starts now. Only passes that all ranks ended together count, so the names stay alike."""
        if self._meeting is None or not isinstance(self._plan.source, UsersStream):
            return None
        return StepCounts(Ranks(self._group), f"{self._meeting}/{epoch}/{self._passes[epoch]}")

    def leave(self, ended: Pass, is_last: bool) -> None:
        """`is_last` says that no other pass of this loader is under way."""
        if ended.counts is not None and ended.counts.endings is not None:
            self._passes[ended.epoch] += 1
        elif ended.counts is not None and is_last:
            ended.counts.withdraw()


def _rank_and_size(group: Any) -> tuple[int, int]:
    """This rank and the number of ranks. Before the process group exists, the launcher's variables have them."""
    ranks = Ranks(group)
    if ranks.size == 1 and group is None and "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return ranks.rank, ranks.size
