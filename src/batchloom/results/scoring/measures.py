"""A metric as a function of any of a run's rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy as np

from batchloom.core.layout import Array, Ints
from batchloom.core.tree import name_of, walk

_MOST_TOTALS = 2**23


class Measure(ABC):
    """One that adds up is resampled from the totals of groups of rows. Any other is worked out anew each time.

    Attributes:
        most_groups: How many groups it can afford to have the totals of.
        most_rows: Up to how many rows it can afford to be worked out anew for each resample.
        by_row: Each row's own value, if that means something. NaN where a row has none.
        counts_errors: Whether `by_row` is a row's number of errors, so that less is better under any name.
        queries: For a ranking of rows, the number of each one's query. A resample must draw a query whole.
    """

    most_groups, most_rows = 4096, 50_000
    by_row: Array | None = None
    counts_errors = False
    queries: Ints | None = None

    @abstractmethod
    def value(self, rows: Ints) -> Any:
        """What evaluating just these rows gives, or `None` if they have nothing to score."""

    def add_up(self, rows: Ints, groups: Ints, count: int) -> Array | None:
        """A line of totals for each of `count` groups, if it adds up. `rows[i]` is in the group `groups[i]`."""
        return None

    def finish(self, totals: Array) -> Array:
        """For each line of totals, the numbers in its value."""
        raise NotImplementedError

    def has_room_for(self, width: int) -> None:
        self.most_groups = min(self.most_groups, max(_MOST_TOTALS // max(width, 1), 256))


def numbers_in(value: Any) -> dict[str, float]:
    """By their dotted names, since a metric may be a list or a dict. A lone number has the name ""."""
    return {name_of(path): float(leaf) for path, leaf in walk(value) if isinstance(leaf, Real)}


class Sums(Measure):
    """`formula` gets the sum of each of `columns`, which have a number for each row."""

    def __init__(self, formula: Callable[..., Array], *columns: Array) -> None:
        self._formula, self._columns = formula, columns

    def value(self, rows: Ints) -> float | None:
        return float(self.finish(self.add_up(rows, np.zeros_like(rows), 1))[0, 0])

    def add_up(self, rows: Ints, groups: Ints, count: int) -> Array:
        return np.column_stack([np.bincount(groups, column[rows], count) for column in self._columns])

    def finish(self, totals: Array) -> Array:
        with np.errstate(all="ignore"):
            return self._formula(*totals.T)[:, None]


class Mean(Sums):
    """The rows' sums over their weights, and `then` of that."""

    def __init__(self, sums: Array, weights: Array | None = None, then: Callable[[Array], Array] = np.positive) -> None:
        self._sums, self._weights = sums, np.ones(len(sums)) if weights is None else weights
        super().__init__(lambda total, weight: then(total / weight), sums, self._weights)
        with np.errstate(all="ignore"):
            self.by_row = np.where(self._weights != 0, sums / self._weights, np.nan)

    def value(self, rows: Ints) -> float | None:
        return super().value(rows) if self._weights[rows].any() or not np.isfinite(self._sums[rows]).all() else None


class Recomputed(Measure):
    def __init__(self, function: Callable[[Ints], Any], most_rows: int) -> None:
        self._function, self.most_rows = function, most_rows

    def value(self, rows: Ints) -> Any:
        return self._function(rows)


def numbered(values: Iterable[Any]) -> tuple[Ints, list[Any]]:
    """A number for each value, and the distinct values in the order of their numbers. NaN counts as `None`."""
    seen: dict[Any, int] = {}
    numbers = np.fromiter((seen.setdefault(_key(value), len(seen)) for value in values), np.int64)
    return numbers, list(seen)


def _key(value: Any) -> Any:
    if type(value) in (str, int):
        return value
    if type(value).__name__ == "NAType":  # pandas' gap, which cannot be compared.
        return None
    value = value.astype("datetime64[us]") if getattr(value, "dtype", None) == "datetime64[ns]" else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple, dict)):
        return tuple(map(_key, value.items() if isinstance(value, dict) else value))
    return None if value != value else value
