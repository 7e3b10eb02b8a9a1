"""The answer within a generated text, whether it is right, and what several samples come to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, Inexact
from fractions import Fraction

# Not a part of a version such as 1.2.3.
_NUMBER = re.compile(r"(?<![\d.])(?:(?<!\w)[-+\u2212])?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?!\.?\d)")

_CURRENCY = r"(?:\\?[$\u00a2-\u00a5\u20a0-\u20bf] ?)?"
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3})?"
_AMOUNT = re.compile(
    # The dash of 10-5 is no sign. The 2 of H2O or of cm^2, and the parts of 1.2.3, are no numbers.
    rf"(?P<minus>(?<![\w)\]%])[-\u2212\u2013])?{_CURRENCY}(?<![\dA-Za-z^])(?<!\^[{{-])(?<!\d\.)"
    rf"(?P<above>{_DIGITS})(?:/(?P<below>{_DIGITS}))?(?!\.?\d)"
)
# GSM8K's last line. Nothing else may be on it, since a heading such as "#### 1. Add the eggs" starts the same.
_MARKED = re.compile(rf"####[ *]*{_CURRENCY}{_AMOUNT.pattern}[ *$%.\r]*$", re.MULTILINE)
_LATEX_COMMA = re.compile(r"\{,\}|,\\!")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")


class Grader:
    """Answers are text. A number has one spelling for each value, so equal numbers are equal answers."""

    def __init__(self, pattern: re.Pattern[str] | None, is_numeric: bool) -> None:
        self.pattern, self.is_numeric = pattern, is_numeric
        self.extracts = pattern is not None or is_numeric

    def answer(self, text: str) -> str | None:
        found = text.strip() if self.pattern is None else answer_in(text, self.pattern)
        return number_in(found) if self.is_numeric and found is not None else found

    def expected(self, references: Sequence[str]) -> set[str]:
        """A reference that is read as a number need not be in the form that the pattern asks of the model."""
        found = (
            (self.answer(text) or number_in(text)) if self.is_numeric else self.answer(text) for text in references
        )
        return {answer for answer in found if answer is not None}


def answer_in(text: str, pattern: re.Pattern[str]) -> str | None:
    """The pattern's last match, or its first group. A number is taken whole, and by its value."""
    if not (matches := list(pattern.finditer(text))):
        return None
    match, group = matches[-1], int(bool(pattern.groups))
    found, (start, stop) = (match[group] or "").strip(), match.span(group)
    if _NUMBER.fullmatch(found.rstrip(".,")) or found.replace(",", "").isdecimal():
        start = text.index(found, start)
        stop = start + len(found := found.rstrip(".,"))
        for number in _NUMBER.finditer(text):
            # `\d+` stops at the comma of 276,000 and at the point of 3.5. A pattern that goes past them means to split.
            before = text[number.start() : start] if match.start() == start else ""
            after = text[stop : number.end()] if match.end() == stop else ""
            if number.start() <= start and stop <= number.end():
                found = before * before.endswith((",", ".")) + found + after * after.startswith((",", "."))
    return _spelled(_value(found)) if _NUMBER.fullmatch(found) else found


def has_marked_number(text: str) -> bool:
    return _MARKED.search(text) is not None


def number_in(text: str) -> str | None:
    """The first number that `####` marks, since a model may go on to questions of its own. Or else the last."""
    text = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_COMMA.sub(",", text))
    match = _MARKED.search(text) or next(reversed(list(_AMOUNT.finditer(text))), None)
    if match is None or not (below := _value(match["below"] or "1")):
        return None
    return _spelled(_value(match["above"]) / below * (-1 if match["minus"] else 1))


def _value(number: str) -> Fraction:
    return Fraction(Decimal(number.replace(",", "").replace("\u2212", "-")))


def _spelled(value: Fraction) -> str:
    """As a decimal if it has one that ends. Through `Decimal`, since `str` refuses a very long `int`."""
    above, below = value.as_integer_ratio()
    exact = Context(prec=above.bit_length() + below.bit_length(), Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[Inexact])
    try:
        return f"{exact.divide(above, below):f}"
    except Inexact:
        return f"{Decimal(above)}/{Decimal(below)}"


def majority(answers: Sequence[str | None]) -> str | None:
    """Samples without an answer do not vote. Of answers with equal votes, the one that was given first wins."""
    votes = Counter(filter(None, answers))
    return max(votes, key=votes.__getitem__, default=None)


def usual_ks(samples: int) -> list[int]:
    powers = {base**power for base in (2, 10) for power in range(samples.bit_length())}
    return sorted(k for k in {*powers, 5, samples} if k <= samples)
