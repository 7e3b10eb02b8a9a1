"""Places between a stream's windows, from which a loader goes on without reading the rows before."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from batchloom.core import codec
from batchloom.loading.plan import Plan
from batchloom.loading.sources import UsersStream


class Reading:
    """One pass over a stream, from its start or from a bookmark."""

    def __init__(self, plan: Plan, epoch: int, bookmark: Mapping[str, Any] | None) -> None:
        assert isinstance(plan.source, UsersStream)
        self._source, self.cursor = plan.source, plan.cursor(epoch)
        # States of the stream, each with the number of rows that it had given.
        self._states = deque[tuple[str, int]]()
        if bookmark is None:
            self._reader = self.cursor.reader = self._source.open()
            return
        random, not_per_token = codec.loads(bookmark["plan"])
        if self.cursor.random is not None:
            self.cursor.random.bit_generator.state = random
        if not_per_token:
            self.cursor.collator = self.cursor.collator.knowing(set(not_per_token))
        self._source.state.start, self.cursor.row = bookmark["start"], bookmark["marks"]["rows"]
        self._states.append((bookmark["state"], bookmark["given"]))
        self._reader = self.cursor.reader = self._source.open_at(*self._states[0])
        self._reader.read(self.cursor.row - bookmark["given"])

    def bookmark(self) -> dict[str, Any] | None:
        """After a window. If the stream has given more rows than that took, as tables do, an earlier state serves."""
        cursor, states = self.cursor, self._states
        given = cursor.row + self._reader.ahead
        if not (states and states[-1][1] == given) and (state := self._source.state.now()) is not None:
            states.append((state, given))
        while len(states) > 1 and states[1][1] <= cursor.row:
            states.popleft()
        if not states or states[0][1] > cursor.row:
            return None
        random = None if cursor.random is None else cursor.random.bit_generator.state
        plan = codec.dumps([random, sorted(getattr(cursor.collator, "not_per_token", ()), key=str)])
        return {"state": states[0][0], "given": states[0][1], "start": self._source.state.start, "plan": plan}
