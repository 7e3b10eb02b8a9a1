"""Batches for sharing prefixes: rows that begin alike stand together, and a budget counts the tokens that they add."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from batchloom.batching.field import Field
from batchloom.batching.names import IDS
from batchloom.batching.reading import Rows, check_rows, raw_columns, read_column
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Ints, offsets_of
from batchloom.core.prefixes import Sequences
from batchloom.loading.plan import Budget, Window
from batchloom.loading.sources import IndexedRows

# Rows are sorted a span at a time, which bounds the memory and keeps the time linear.
_SPAN_TOKENS, _SPAN_ROWS = 2**25, 2**18
_BLOCK_TOKENS, _FIRST_BLOCK_ROWS = 2**20, 16
# A batch is collated whole, however few tokens it adds.
_MOST_POSITIONS, _MOST_ROWS = 2**19, 1024
# A token that two ranks both compute counts as this many that one has more than its share.
_COST_OF_SPLITTING = 4


class Span(NamedTuple):
    """Rows in the tree's order. Of each: the tokens that it has, adds, and shares with the one before."""

    places: Ints
    tokens: Ints
    added: Ints
    common: Ints
    sizes: Ints


class Families:
    """
    Args:
        may_share: Whether rows with these fields can share.
        least_saving: The share of the tokens below which rows run as if they had nothing in common.
    """

    def __init__(self, fields: Mapping[str, Field], may_share: Callable[[set[str]], bool], least_saving: float) -> None:
        self._fields, self._may_share, self._least_saving = fields, may_share, least_saving

    def plan(
        self, source: IndexedRows, window: Window, wanted: Ints, budget: Budget, rank: int, ranks: int
    ) -> tuple[list[Ints], Ints]:
        """This rank's batches of the `wanted` places in the window, and the places of all rows that do not share."""
        batches, is_left = [], np.ones(len(window.ids), bool)
        for span in self._spans(source, window, wanted):
            if span.added.sum() < (1 - self._least_saving) * span.tokens.sum():
                is_left[span.places] = False
                start, stop = _cuts(span, ranks)[rank : rank + 2]
                batches += _batches(Span(*(column[start:stop] for column in span)), budget)
        return batches, np.flatnonzero(is_left)

    def _spans(self, source: IndexedRows, window: Window, wanted: Ints) -> Iterator[Span]:
        ids = wanted if window.held is not None else window.ids[wanted]
        blocks: list[tuple[Array, Ints, Ints]] = []
        first = start = tokens = 0
        step = _FIRST_BLOCK_ROWS
        while start < len(ids):
            some = ids[start : start + step]
            is_run = some[-1] - some[0] == len(some) - 1
            block = self._read(source.span(int(some[0]), int(some[-1]) + 1) if is_run else source.take(some.tolist()))
            if block is None:
                return
            blocks.append(block)
            start, tokens = start + len(some), tokens + len(block[0])
            step = min(max(_BLOCK_TOKENS * len(some) // max(len(block[0]), 1), 1), 4 * step, source.block_rows)
            if start == len(ids) or tokens >= _SPAN_TOKENS or start - first >= _SPAN_ROWS:
                yield _sorted(wanted[first:start], blocks)
                first, tokens = start, 0

    def _read(self, rows: Rows) -> tuple[Array, Ints, Ints] | None:
        """The rows' tokens, how many sequences each row has, and their lengths. Bad rows are left to the collator."""
        try:
            columns = dict(raw_columns(check_rows(rows), self._fields))
            if (IDS,) not in columns or not self._may_share({str(path[0]) for path in columns}):
                return None
            column = read_column(columns[IDS,])
        except BatchError:
            return None
        if column is None or column.present is not None or column.ragged.values.is_floating_point():
            return None
        levels = column.ragged.layout.as_levels()
        if (
            len(levels) not in (1, 2)
            or not (counts := levels[0] if len(levels) == 2 else np.ones_like(levels[0])).all()
        ):
            return None
        return column.ragged.values.numpy().astype(np.int32), counts, levels[-1]


def _sorted(places: Ints, blocks: list[tuple[Array, Ints, Ints]]) -> Span:
    """It empties `blocks`, so that their memory is free before the next span is read."""
    sequences = Sequences([block[0] for block in blocks])
    counts, lengths = (np.concatenate([block[part] for block in blocks]) for part in (1, 2))
    blocks.clear()
    firsts, starts = offsets_of(counts), offsets_of(lengths)
    order, tokens, firsts = sequences.order(starts[firsts]), np.diff(starts[firsts]), firsts[:-1]
    within = np.zeros_like(tokens)
    if len(lengths) > len(counts):
        repeated = sequences.common(starts[:-1], lengths)
        repeated[firsts] = 0
        within = np.add.reduceat(repeated, firsts)
    whole = sequences.common(starts[firsts][order], tokens[order])
    common = np.minimum(whole, lengths[firsts][order])
    added = np.where(whole == tokens[order], 0, (tokens - within)[order] - common)
    sizes = np.column_stack([counts, np.maximum.reduceat(lengths, firsts)])
    return Span(places[order], tokens[order], added, common, sizes[order])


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
