"""How much padding each way of batching would make. The loader's own planner forms the batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from batchloom.batching.collator import Collator
from batchloom.batching.placement import round_up
from batchloom.core.layout import Array, offsets_of
from batchloom.loading.plan import Budget, Plan
from batchloom.loading.sizes import RowSizer
from batchloom.loading.sources import IndexedRows

_FIXED_BATCHES_AT_A_TIME = 1024


@dataclass
class Padding:
    """What `loader` makes with these `options`: `positions` in all, of which `tokens` are real."""

    options: str
    batches: int = 0
    positions: int = 0
    tokens: int = 0

    @property
    def share(self) -> float:
        return 1 - self.tokens / self.positions if self.positions else 0.0


class PaddingCounter:
    """Plans `window` rows at a time, or with `None` all of them at the end."""

    def __init__(self, budget: Budget, packs: bool, multiple: int, window: int | None) -> None:
        options = f"batch_size={budget.max_rows}" if budget.max_rows else f"max_tokens={budget.max_tokens}"
        self._padding = Padding(f"{options}, pack=True" if packs else options)
        sizer = RowSizer(Collator(pack=packs, multiple_of=multiple), None)
        self._plan = Plan(IndexedRows([]), sizer, budget, sort=budget.max_tokens is not None, order="probe")
        self._packs, self._multiple = packs, multiple
        self._window = budget.max_rows * _FIXED_BATCHES_AT_A_TIME if budget.max_rows else window
        self._waiting: list[Array] = []
        self._held = 0

    def see(self, measures: Array) -> None:
        """For each row, the `(sequences, length)` that a budget counts, then its `(sequences, length, tokens)`."""
        self._waiting.append(measures)
        self._held += len(measures)
        if self._window is not None and self._held >= self._window:
            rest = np.concatenate(self._waiting)
            self._waiting = []
            while len(rest) >= self._window:
                self._add(rest[: self._window])
                rest = rest[self._window :]
            self._waiting, self._held = [rest.copy()], len(rest)

    def finish(self) -> Padding:
        if self._held:
            self._add(np.concatenate(self._waiting))
        self._waiting, self._held = [], 0
        return self._padding

    def _add(self, measures: Array) -> None:
        sizes = measures[:, :2].astype(np.int64)
        sizes[:, 1] = round_up(sizes[:, 1], 1 if self._packs else self._multiple)
        batches = self._plan.group(sizes)
        rows = np.fromiter(map(len, batches), np.int64, len(batches))
        order, starts = np.concatenate(batches), offsets_of(rows)[:-1]
        sequences, lengths = (measures[order, column].astype(np.int64) for column in (2, 3))
        if self._packs:
            positions = round_up(np.add.reduceat(lengths, starts), self._multiple)
        else:
            widths = round_up(np.maximum.reduceat(lengths, starts), self._multiple)
            positions = rows * np.maximum.reduceat(sequences, starts) * widths
        self._padding.batches += len(batches)
        self._padding.positions += int(positions.sum())
        self._padding.tokens += int(measures[:, 4].sum(dtype=np.int64))
