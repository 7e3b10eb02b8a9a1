"""Packs for training in which a common prefix counts once, and the rows that have it stay together.

A family is a subtree of the rows' prefix tree that fits in a pack. Families are packed by best fit. A larger subtree is
packed first by itself, in the room that its prefix leaves, and its packs are then fitted like families.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from batchloom.batching.reading import Rows
from batchloom.core.layout import Bools, Ints
from batchloom.loading.best_fit import best_fit
from batchloom.loading.sources import IndexedRows
from batchloom.loading.spans import Block, Span, read_tokens, sorted_spans, truncated

# A prefix makes a family if it has this many tokens, or is this part of the row. Rows that only start with the same
# word would otherwise meet in every epoch.
_LEAST_PREFIX, _LEAST_PART = 8, 8
_MOST_LEVELS = 64


class RowTree(NamedTuple):
    """Rows in the tree's order. Of each: its tokens once its choices share, and those shared with the row before."""

    places: Ints
    own: Ints
    common: Ints

    @classmethod
    def of(cls, rows: IndexedRows, collator: Any) -> RowTree | None:
        """`None` if the rows do not show their tokens before they are collated."""

        def read(some: Rows) -> Block | None:
            block = read_tokens(some, collator.fields, lambda _: True)
            if block is None or collator.overflow != "truncate" or not collator.max_length:
                return block
            return truncated(block, collator.max_length, collator.truncation_side == "left")

        ids = np.arange(len(rows))
        spans = list(sorted_spans(rows, ids, ids, read))
        if not spans or sum(len(span.places) for span in spans) != len(rows):
            return None
        whole = Span(*map(np.concatenate, zip(*spans, strict=True)))
        return (
            cls(whole.places, whole.own, whole.common) if collator.share else cls(whole.places, whole.tokens, 0 * ids)
        )


class Packer:
    """
    Attributes:
        families: For each row by its place, the first place in its family.
        packs: The places in each pack, family by family.
    """

    def __init__(
        self, tree: RowTree, max_tokens: int | None, max_rows: int | None, random: np.random.Generator | None
    ) -> None:
        # Without a limit on tokens, one that no pack reaches.
        self._max_tokens = max_tokens or int(tree.own.max() + 1) * (max_rows or 1)
        self._max_rows = max_rows or self._max_tokens
        self._tree, self._random = tree, random
        self._starts_family: Bools = np.zeros(len(tree.own), bool)
        pack_of = np.empty_like(tree.places)
        pack_of[tree.places] = self._pack(0, len(tree.own), 0)[0]
        firsts = np.minimum.reduceat(tree.places, np.flatnonzero(self._starts_family))
        self.families = np.empty_like(tree.places)
        self.families[tree.places] = firsts[self._starts_family.cumsum() - 1]
        self.packs: list[Ints] = np.split(np.lexsort([self.families, pack_of]), np.bincount(pack_of).cumsum()[:-1])

    def _pack(self, start: int, stop: int, level: int) -> tuple[Ints, Ints]:
        """For the rows of one subtree: each one's pack, and the most tokens that each pack has."""
        own, common = self._tree.own[start:stop], self._tree.common[start:stop]
        depth = int(common[1:].min()) if len(own) > 1 else 0
        gain = common - depth
        joins = (gain > 0) & ((gain >= _LEAST_PREFIX) | (gain * _LEAST_PART >= own - depth)) & (level < _MOST_LEVELS)
        joins[0] = False
        firsts, part_of = np.flatnonzero(~joins), (~joins).cumsum() - 1
        self._starts_family[start + firsts] = True
        costs, rows = np.add.reduceat(own - np.where(joins, common, depth), firsts), np.bincount(part_of)
        room = max(self._max_tokens - depth, 1)
        all_costs, parts = [costs], len(costs)
        for part in np.flatnonzero((rows > 1) & ((costs > room) | (rows > self._max_rows))).tolist():
            first, last = firsts[part], firsts[part] + rows[part]
            inner, inner_costs = self._pack(start + first, start + last, level + 1)
            part_of[first:last], parts = parts + inner, parts + len(inner_costs)
            all_costs.append(inner_costs - depth)
        used, part_of, rows = np.unique(part_of, return_inverse=True, return_counts=True)
        costs = np.concatenate(all_costs)[used]
        pack_of = self._fit(costs, rows, room)
        return pack_of[part_of], np.bincount(pack_of, costs).astype(np.int64) + depth

    def _fit(self, costs: Ints, rows: Ints, room: int) -> Ints:
        """A part weighs the larger of its shares of the two limits, so a pack keeps to both.

        Only equal parts change places from epoch to epoch, so the number of packs stays the same.
        """
        weights = np.maximum(costs * self._max_rows, rows * room)
        order = np.arange(len(costs)) if self._random is None else self._random.permutation(len(costs))
        order = order[np.lexsort([-rows[order], -costs[order], -weights[order]])]
        pack_of = np.empty_like(order)
        pack_of[order] = best_fit(weights[order], room * self._max_rows)
        return pack_of
