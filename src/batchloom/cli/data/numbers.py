"""Cells as numbers, with either decimal mark."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import pyarrow as pa

from batchloom.cli.data.part import Part, block_rows

_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}([{other} '\u2019\xa0\u202f])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_LONGEST = 400
# Full-width forms and the minus sign. Not NFKC, which would read 10² as 102.
_PLAIN = {**{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}, 0x2212: ord("-")}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a finite number. `1,234` has two."""
    cell = cell.strip().translate(_PLAIN)
    found = {}
    for mark, pattern in _NUMBER.items():
        if len(cell) <= _LONGEST and (match := pattern.fullmatch(cell)):
            value = float((cell.replace(match[1], "") if match[1] else cell).replace(mark, "."))
            if math.isfinite(value):
                found[mark] = value
    return found


def decimal_marks(part: Part) -> set[str]:
    """The marks with which a file may have written those of its numbers that read both ways."""
    shown, doubtful = set[str](), set[str]()
    for cell in _short_texts(part):
        if "." in cell or "," in cell:
            found = readings(cell)
            if len(found) == 1:
                shown.update(found)
            elif found:
                doubtful.add("," if "," in cell else ".")
    if not doubtful:
        return set()
    # With nothing else to go by, `1.234` is what programs write, unless the file has the look of a European one.
    return shown or ({"."} if doubtful == {"."} and not part.semicolons else {".", ","})


def _short_texts(part: Part) -> Iterator[str]:
    for block in part.blocks(block_rows(len(part.columns))):
        for name in part.columns:
            if block.arrow is None or block.arrow[name].type in (pa.string(), pa.large_string()):
                yield from (cell for cell in block.column(name) if isinstance(cell, str) and len(cell) <= _LONGEST)
