"""Bins for lengths, with round edges."""

from __future__ import annotations

from itertools import count, pairwise

import numpy as np

from batchloom.core.layout import Array, Ints


class Bins:
    """About `most` bins over these lengths, of which there are `counts` each.

    Where a long tail would crowd nearly all the rows into the first bins, each bin is twice as wide as the last.
    """

    def __init__(self, lengths: Ints, counts: Array, most: int) -> None:
        low, high = int(lengths.min()), int(lengths.max())
        crowded = counts[lengths <= low + (high - low) / 8].sum() >= 0.9 * counts.sum()
        self.doubling = bool(crowded and high > 16 * max(low, 4))
        if self.doubling:
            edges = [2**power // 2 for power in range(low.bit_length(), high.bit_length() + 2)]
        else:
            steps = (factor * 10**power for power in count() for factor in (1, 2, 5))
            step = next(step for step in steps if high // step - low // step < most)
            edges = list(range(low // step * step, high + step + 1, step))
        self.edges: list[int] = edges
        self._bin_of = np.searchsorted(edges, lengths, side="right") - 1

    def totals(self, values: Array) -> Array:
        """For a value beside each length, the sum in each bin."""
        return np.bincount(self._bin_of, values, len(self.edges) - 1)

    def names(self) -> list[str]:
        return [f"{start:,}" + (f"-{stop - 1:,}" if stop > start + 1 else "") for start, stop in pairwise(self.edges)]
