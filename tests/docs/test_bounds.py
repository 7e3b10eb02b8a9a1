"""What `make bench` makes of a figure."""

import pytest

from benchmarks import harness


@pytest.mark.parametrize(
    ("value", "bounds", "fails", "is_short"),
    [
        (3, {"at_most": 5, "target": 3}, False, False),
        (4, {"at_most": 5, "target": 3}, False, True),
        (6, {"at_most": 5, "target": 3}, True, True),
        (40, {"at_least": 30, "target": 40}, False, False),
        (35, {"at_least": 30, "target": 40}, False, True),
        (29, {"at_least": 30}, True, False),
        (float("nan"), {"at_least": 30}, True, False),
    ],
)
def test_a_regression_fails_and_a_missed_target_is_named(monkeypatch, capsys, value, bounds, fails, is_short):
    monkeypatch.setattr(harness, "missed", [])
    monkeypatch.setattr(harness, "short_of_target", [])
    harness.report("a figure", value, **bounds)
    assert harness.finish() == ("missed: a figure" if fails else 0)
    assert ("SHORT OF TARGET: a figure" in capsys.readouterr().out) == is_short
