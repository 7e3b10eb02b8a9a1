"""Rows sorted by their tokens, so that those with a common prefix stand together, and what each adds to the tree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from batchloom.batching.field import Field
from batchloom.batching.names import IDS
from batchloom.batching.reading import Rows, check_rows, raw_columns, read_column
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Ints, offsets_of, ranges
from batchloom.core.prefixes import Sequences
from batchloom.loading.sources import IndexedRows

# Rows are sorted a span at a time, which bounds the memory and keeps the time linear.
_SPAN_TOKENS, _SPAN_ROWS = 2**25, 2**18
_BLOCK_TOKENS, _FIRST_BLOCK_ROWS = 2**20, 16
# Some rows' tokens, how many sequences each row has, and their lengths.
Block = tuple[Array, Ints, Ints]


class Span(NamedTuple):
    """Rows in the tree's order.

    Attributes:
        tokens, own: How many tokens each has, and how many are left once its choices share.
        added, common: How many it adds to the tree, and how many it shares with the row before.
    """

    places: Ints
    tokens: Ints
    own: Ints
    added: Ints
    common: Ints
    sizes: Ints


def sorted_spans(source: IndexedRows, ids: Ints, places: Ints, read: Callable[[Rows], Block | None]) -> Iterator[Span]:
    """Of the source's rows with these ids, which the caller knows by `places`. They end at a block that is `None`."""
    blocks: list[Block] = []
    first = start = tokens = 0
    step = _FIRST_BLOCK_ROWS
    while start < len(ids):
        some = ids[start : start + step]
        is_run = some[-1] - some[0] == len(some) - 1
        block = read(source.span(int(some[0]), int(some[-1]) + 1) if is_run else source.take(some.tolist()))
        if block is None:
            return
        blocks.append(block)
        start, tokens = start + len(some), tokens + len(block[0])
        step = min(max(_BLOCK_TOKENS * len(some) // max(len(block[0]), 1), 1), 4 * step, source.block_rows)
        if start == len(ids) or tokens >= _SPAN_TOKENS or start - first >= _SPAN_ROWS:
            yield _sorted(places[first:start], blocks)
            first, tokens = start, 0


def read_tokens(rows: Rows, fields: Mapping[str, Field], may_share: Callable[[set[str]], bool]) -> Block | None:
    """Bad rows are left to the collator."""
    try:
        columns = dict(raw_columns(check_rows(rows), fields))
        if (IDS,) not in columns or not may_share({str(path[0]) for path in columns}):
            return None
        column = read_column(columns[IDS,])
    except BatchError:
        return None
    if column is None or column.present is not None or column.ragged.values.is_floating_point():
        return None
    levels = column.ragged.layout.as_levels()
    if len(levels) not in (1, 2) or not (counts := levels[0] if len(levels) == 2 else np.ones_like(levels[0])).all():
        return None
    return column.ragged.values.numpy().astype(np.int32), counts, levels[-1]


def truncated(block: Block, most: int, left: bool) -> Block:
    tokens, counts, lengths = block
    kept = lengths.clip(max=most)
    return tokens[ranges(offsets_of(lengths)[:-1] + (lengths - kept) * left, kept)], counts, kept


def _sorted(places: Ints, blocks: list[Block]) -> Span:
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
    leading = lengths[firsts][order]
    common = np.minimum(whole, np.minimum(leading, np.roll(leading, 1)))
    own = (tokens - within)[order]
    added = np.where(whole == tokens[order], 0, own - common)
    sizes = np.column_stack([counts, np.maximum.reduceat(lengths, firsts)])
    return Span(places[order], tokens[order], own, added, common, sizes[order])
