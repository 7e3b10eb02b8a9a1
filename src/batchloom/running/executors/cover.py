"""Choosing which of the sequences that ran in a tree to compare with themselves alone."""

from __future__ import annotations

import numpy as np

from batchloom.core.layout import Ints

# Extra checks, beyond one for each range, may cost this share of the tokens.
_SHARE = 0.015


class Cover:
    """Chooses few sequences that together reach the highest value of each measure at which a model may go wrong.

    Args:
        bits: For each measure, how many doublings count as one range. A new highest range is always checked. Where it
            is 1, so is any new maximum if the allowance permits, since a window need not be a power of two.
    """

    def __init__(self, bits: list[int]) -> None:
        self._bits, self._covered, self._allowance = np.array(bits), np.full(len(bits), -1), 0.0

    def to_check(self, reach: Ints, costs: Ints, computed: int) -> list[int]:
        """`reach` has a row for each sequence, and a column for each measure. `computed` tokens pay for checks."""
        chosen: list[int] = []
        self._allowance += _SHARE * computed
        while True:
            most = self._ranges(reach.max(0))
            covers = (self._ranges(reach) == most) & (most > self._ranges(self._covered))
            if not covers.any():
                is_further = (reach == reach.max(0)) & (reach > self._covered) & (self._bits == 1)
                covers = is_further & (costs <= self._allowance)[:, None]
            if not covers.any():
                return chosen
            chosen.append(row := int(np.lexsort((costs, -covers.sum(1)))[0]))
            self._covered, self._allowance = np.maximum(self._covered, reach[row]), self._allowance - costs[row]

    def _ranges(self, values: Ints) -> Ints:
        return np.where(values < 0, -1, -(-np.frexp(values)[1] // self._bits))
