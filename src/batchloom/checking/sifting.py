"""Finding every row on which a function of many rows fails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchloom.core.errors import BatchError, ShapeError
from batchloom.core.layout import Ints

Attempt = Callable[[Ints], Any]
Failures = list[tuple[Ints, Exception]]


class Sifted(NamedTuple):
    """The places that pass together and what they gave, and the others with their errors."""

    passed: Ints
    result: Any
    failures: Failures


def sift(attempt: Attempt, places: Ints, *, alike: bool = False) -> Sifted:
    """With `alike`, a `BatchError` that names no row and that the first row has alone is taken to be every row's."""
    result, error = _try(attempt, places)
    if error is None:
        return Sifted(places, result, [])
    names_no_row = isinstance(error, BatchError) and error.position is None
    if alike and names_no_row and str(_try(attempt, places[:1])[1]) == str(error):
        return Sifted(places[:0], None, [(places, error)])
    failures = _culprits(attempt, places, error)
    for is_last_try in (False, True):
        rest = np.setdiff1d(places, np.concatenate([places[:0], *(rows for rows, _ in failures)]))
        result, error = _try(attempt, rest) if len(rest) else (None, None)
        if error is None:
            return Sifted(rest, result, failures)
        failures.append((rest if is_last_try else _odd_ones(attempt, rest), error))
    return Sifted(places[:0], None, failures)


def _try(attempt: Attempt, places: Ints) -> tuple[Any, Exception | None]:
    try:
        return attempt(places), None
    except Exception as error:  # A user's dataset, collator or objective may raise anything.
        error.__context__ = error.__cause__ = None
        return None, error.with_traceback(None)  # The frames would keep the rows in memory.


def _culprits(attempt: Attempt, places: Ints, error: Exception) -> Failures:
    """The rows that an error names or that fail alone, found by halving."""
    if len(places) == 1:
        return [(places, error)]
    failures: Failures = []
    if isinstance(error, BatchError) and error.position is not None and 0 <= error.position < len(places):
        failures.append((places[[error.position]], error))
        places = np.delete(places, error.position)
    for half in filter(len, np.array_split(places, 2)):
        if (failure := _try(attempt, half)[1]) is not None:
            failures += _culprits(attempt, half, failure)
    return failures


def _odd_ones(attempt: Attempt, places: Ints) -> Ints:
    """Of rows that only fail together: those that fail beside the first, or else the others if they are fewer."""
    clashes = np.array([False, *(_try(attempt, places[[0, n]])[1] is not None for n in range(1, len(places)))])
    if not clashes.any():
        return places
    odd: Ints = places[clashes if 2 * clashes.sum() <= len(places) else ~clashes]
    return odd


class ShapeErrors:
    """An error about a row's shapes holds for every row that has the same shapes, so those need not be tried.

    A slip in preparing the data tends to be in all its rows, and halving down to each would take minutes.
    """

    def __init__(self) -> None:
        self._known: dict[bytes, Exception] = {}

    def learn(self, failures: Failures, shapes: Ints) -> None:
        for places, error in failures:
            if isinstance(error, ShapeError):
                self._known.update((row.tobytes(), error) for row in shapes[places])

    def recall(self, places: Ints, shapes: Ints) -> tuple[Ints, Failures]:
        """The places that must still be tried, and the others with their errors."""
        if not self._known:
            return places, []
        found: dict[Exception | None, list[int]] = {}
        for place, row in zip(places.tolist(), shapes[places], strict=True):
            found.setdefault(self._known.get(row.tobytes()), []).append(place)
        rest = np.array(found.pop(None, []), np.int64)
        return rest, [(np.array(own), error) for error, own in found.items() if error is not None]
