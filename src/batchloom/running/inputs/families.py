"""Batches for sharing prefixes: rows that begin alike stand together, and a budget counts the tokens that they add."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from batchloom.batching.field import Field
from batchloom.core.layout import Ints, offsets_of
from batchloom.loading.plan import Budget, Window
from batchloom.loading.sources import IndexedRows
from batchloom.loading.spans import Span, read_tokens, sorted_spans

# A batch is collated whole, however few tokens it adds.
_MOST_POSITIONS, _MOST_ROWS = 2**19, 1024
# A token that two ranks both compute counts as this many that one has more than its share.
_COST_OF_SPLITTING = 4


class Families:
    """
    Args:
        may_share: Whether rows with these fields can share.
        least_saving: The share of the tokens below which rows run as if they had nothing in common.
    """

    def __init__(self, fields: Mapping[str, Field], may_share: Callable[[set[str]], bool], least_saving: float) -> None:
        self._read, self._least_saving = partial(read_tokens, fields=fields, may_share=may_share), least_saving

    def plan(
        self, source: IndexedRows, window: Window, wanted: Ints, budget: Budget, rank: int, ranks: int
    ) -> tuple[list[Ints], Ints]:
        """This rank's batches of the `wanted` places in the window, and the places of all rows that do not share."""
        batches, is_left = [], np.ones(len(window.ids), bool)
        ids = wanted if window.held is not None else window.ids[wanted]
        for span in sorted_spans(source, ids, wanted, self._read):
            if span.added.sum() < (1 - self._least_saving) * span.tokens.sum():
                is_left[span.places] = False
                start, stop = _cuts(span, ranks)[rank : rank + 2]
                batches += _batches(Span(*(column[start:stop] for column in span)), budget)
        return batches, np.flatnonzero(is_left)


def _cuts(span: Span, ranks: int) -> list[int]:
    """Where each rank's rows start: near an even share of the work, and between families if one ends near there."""
    before, twice = offsets_of(span.added), np.append(span.common, 0) * _COST_OF_SPLITTING
    cuts = [0]
    for left in range(ranks, 1, -1):
        start = cuts[-1]
        even = before[start] + (before[-1] - before[start]) / left
        cuts.append(start + int((np.abs(before[start:] - even) + twice[start:]).argmin()))
    return [*cuts, len(span.places)]


def _batches(span: Span, budget: Budget) -> list[Ints]:
    """A row that repeats the one before adds nothing, so it joins that one's batch whatever the budget."""
    limits = [(offsets_of(span.added), budget.max_tokens), (offsets_of(span.added > 0), budget.max_rows)]  # type: ignore[arg-type]
    bounds = [0]
    while (start := bounds[-1]) < len(span.places):
        stop = start + _MOST_ROWS
        for sums, most in limits:
            if most is not None:
                stop = min(stop, int(sums.searchsorted(max(sums[start] + most, sums[start + 1]), "right")) - 1)
        sizes = span.sizes[start:stop]
        padded = np.maximum.accumulate(sizes).prod(1) * np.arange(1, len(sizes) + 1)
        bounds.append(start + max(int(padded.searchsorted(_MOST_POSITIONS, "right")), 1))
    return [span.places[start:stop] for start, stop in pairwise(bounds)]
