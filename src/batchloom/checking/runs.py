"""One number for each row, in little memory as long as most rows have the number of the row before."""

from __future__ import annotations

import numpy as np

from batchloom.core.layout import Ints, offsets_of, ranges

NOTHING = -(2**62)


class Runs:
    """Rows that are never added hold `NOTHING`. With `may_give_up`, numbers that change all the time are dropped."""

    def __init__(self, may_give_up: bool = False) -> None:
        self._may_give_up = may_give_up
        self._runs: list[Ints] = []
        self._rows = self._changes = 0

    def add(self, first_row: int, values: Ints) -> None:
        if self._has_given_up():
            return
        self.fill_to(first_row)
        starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
        self._runs.append(np.stack([values[starts], np.diff(starts, append=len(values))]))
        self._rows, self._changes = self._rows + len(values), self._changes + len(starts) - 1
        if self._has_given_up():
            self._runs = []

    def _has_given_up(self) -> bool:
        return self._may_give_up and self._changes > 4096 + self._rows // 2

    def fill_to(self, rows: int) -> None:
        if rows > self._rows:
            self._runs.append(np.array([[NOTHING], [rows - self._rows]]))
            self._rows = rows

    def _joined(self) -> Ints:
        self._runs = [np.concatenate([np.zeros((2, 0), np.int64), *self._runs], axis=1)]
        return self._runs[0]

    def counts(self) -> dict[int, int]:
        """How many rows hold each number."""
        values, lengths = self._joined()
        distinct, which = np.unique(values, return_inverse=True)
        return dict(zip(distinct.tolist(), np.bincount(which, lengths).astype(np.int64).tolist(), strict=True))

    def rows_with(self, wanted: list[int]) -> tuple[Ints, Ints]:
        """The rows that hold any of these numbers, and the number of each."""
        values, lengths = self._joined()
        chosen = np.isin(values, wanted)
        return ranges(offsets_of(lengths)[:-1][chosen], lengths[chosen]), np.repeat(values[chosen], lengths[chosen])
