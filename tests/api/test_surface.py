import json

import pytest

from tests.api import reference
from tests.api.surface import PINNED, breaks, surface


def test_no_pinned_name_parameter_or_flag_has_changed():
    assert list(breaks(json.loads(PINNED.read_text()), surface())) == []


def test_everything_public_is_pinned():
    assert json.loads(PINNED.read_text()) == surface(), "run: python -m tests.api.surface"


def test_the_api_reference_is_that_of_the_docstrings():
    assert reference.PAGE.read_text() == reference.page(), "run: make docs"


POSITIONAL, KEYWORD = "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY=1"


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        ({"a": POSITIONAL, "b": POSITIONAL, "k": KEYWORD, "new": KEYWORD}, False),
        ({"b": POSITIONAL, "a": POSITIONAL, "k": KEYWORD}, True),
        ({"a": POSITIONAL, "b": POSITIONAL, "k": "KEYWORD_ONLY=2"}, True),
        ({"a": POSITIONAL, "b": POSITIONAL}, True),
        ({"a": POSITIONAL, "b": POSITIONAL, "k": KEYWORD, "new": "KEYWORD_ONLY"}, True),
    ],
)
def test_what_counts_as_a_break(now, is_break):
    assert any(breaks({"f": {"a": POSITIONAL, "b": POSITIONAL, "k": KEYWORD}}, {"f": now})) == is_break
