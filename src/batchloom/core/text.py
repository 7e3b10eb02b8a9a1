"""Showing text and tables, whatever a user's text holds."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

# Characters that steer a terminal, that turn the text round, or that UTF-8 cannot hold.
_HIDDEN = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: object) -> str:
    """The text, with such characters spelt out as escapes. Line ends stay."""
    return _HIDDEN.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def aligned(rows: Sequence[Sequence[object]], right: Collection[int] = ()) -> list[str]:
    """A line for each row, in columns. Those at the places in `right` stand to the right."""
    cells = [[shortened(visible(cell).replace("\n", "\\n"), 60) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join((cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(row)).rstrip()
        for row in cells
    ]
