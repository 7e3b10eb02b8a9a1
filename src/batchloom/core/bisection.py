"""Finding the rows on which a function of many rows fails, by halving. Rows are given by their positions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints

Attempt = Callable[[Ints], Any]
Failures = list[tuple[Ints, Exception]]


class Outcome(NamedTuple):
    """What an attempt on these rows returned, or else raised.

    The error has no traceback, which would keep the rows in memory. To show one, run the attempt again.
    """

    positions: Ints
    result: Any
    error: Exception | None


def attempt_on(attempt: Attempt, positions: Ints) -> Outcome:
    try:
        return Outcome(positions, attempt(positions), None)
    except Exception as error:  # A user's dataset, collator or model may raise anything.
        error.__context__ = error.__cause__ = None
        return Outcome(positions, None, error.with_traceback(None))


def bisect(attempt: Attempt, outcome: Outcome) -> Iterator[Outcome]:
    """Split the outcome's rows into parts that pass and single rows that fail. Each part is tried only when it is due.

    A row that a `BatchError` names by its position is taken to fail, and is not tried alone. If no outcome has an
    error, the rows fail only together.
    """
    positions, _, error = outcome
    if error is None or len(positions) == 1:
        yield outcome
        return
    if isinstance(error, BatchError) and error.position is not None and 0 <= error.position < len(positions):
        yield Outcome(positions[[error.position]], None, error)
        positions = np.delete(positions, error.position)
    middle = (len(positions) + 1) // 2
    for half in filter(len, (positions[:middle], positions[middle:])):
        yield from bisect(attempt, attempt_on(attempt, half))


class Separated(NamedTuple):
    """The rows that pass together and what they gave, and the others with their errors."""

    passed: Ints
    result: Any
    failures: Failures


def separate_failures(attempt: Attempt, positions: Ints, *, alike: bool = False) -> Separated:
    """Find every row that fails, alone or beside the others, and run the attempt on the rest.

    With `alike`, a `BatchError` that names no row and that the first row has alone is taken to be every row's.
    """
    whole = attempt_on(attempt, positions)
    if whole.error is None:
        return Separated(positions, whole.result, [])
    error = whole.error
    names_no_row = isinstance(error, BatchError) and error.position is None
    if alike and names_no_row and str(attempt_on(attempt, positions[:1]).error) == str(error):
        return Separated(positions[:0], None, [(positions, error)])
    failures = [(rows, own) for rows, _, own in bisect(attempt, whole) if own is not None]
    for is_last_try in (False, True):
        rest = np.setdiff1d(positions, np.concatenate([positions[:0], *(rows for rows, _ in failures)]))
        outcome = attempt_on(attempt, rest) if len(rest) else Outcome(rest, None, None)
        if outcome.error is None:
            return Separated(rest, outcome.result, failures)
        failures.append((rest if is_last_try else _odd_ones(attempt, rest), outcome.error))
    return Separated(positions[:0], None, failures)


def _odd_ones(attempt: Attempt, positions: Ints) -> Ints:
    """Of rows that only fail together: those that fail beside the first, or else the others if they are fewer."""
    pairs = (positions[[0, other]] for other in range(1, len(positions)))
    clashes = np.array([False, *(attempt_on(attempt, pair).error is not None for pair in pairs)])
    if not clashes.any():
        return positions
    odd: Ints = positions[clashes if 2 * clashes.sum() <= len(positions) else ~clashes]
    return odd
