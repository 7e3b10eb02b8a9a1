import numpy as np

import batchloom as bl
from batchloom.core.bisection import attempt_on, bisect, separate_failures


def failing_on(bad, tried):
    def attempt(positions):
        tried.append(positions.tolist())
        if bad & set(positions.tolist()):
            raise RuntimeError("a bad row")
        return positions.tolist()

    return attempt


def test_every_row_is_in_one_part_that_passes_or_fails_alone():
    attempt = failing_on({2, 9}, [])
    outcomes = list(bisect(attempt, attempt_on(attempt, np.arange(11))))
    assert np.concatenate([outcome.positions for outcome in outcomes]).tolist() == list(range(11))
    assert [outcome.positions.tolist() for outcome in outcomes if outcome.error] == [[2], [9]]


def test_the_first_failure_costs_a_few_attempts():
    attempt = failing_on(set(range(1024)), tried := [])
    first = next(outcome for outcome in bisect(attempt, attempt_on(attempt, np.arange(1024))) if outcome.error)
    assert first.positions.tolist() == [0] and len(tried) == 11


def test_a_row_that_the_error_names_is_not_tried_alone():
    tried = []

    def attempt(positions):
        tried.append(positions.tolist())
        if 5 in positions:
            raise bl.BatchError("odd", position=positions.tolist().index(5))

    passed, _, failures = separate_failures(attempt, np.arange(3, 8))
    assert passed.tolist() == [3, 4, 6, 7] and [rows.tolist() for rows, _ in failures] == [[5]]
    assert [5] not in tried


def test_of_rows_that_only_fail_together_the_fewer_are_set_aside():
    def attempt(positions):
        if len({position < 6 for position in positions}) > 1:
            raise ValueError("unlike rows")
        return len(positions)

    passed, result, failures = separate_failures(attempt, np.arange(8))
    assert passed.tolist() == list(range(6)) and result == 6
    assert [rows.tolist() for rows, _ in failures] == [[6, 7]]
